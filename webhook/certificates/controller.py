"""Reconciles the certificate Secret, the webhooks' CA bundles and this replica's serving file.

Every replica runs the controller. Writes carry a resourceVersion, so concurrent ones conflict.
"""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from gevent.event import Event
from msgspec import Raw, Struct

from webhook.api.meta import CachedObject, Key, ObjectMeta, get_identity_fields
from webhook.certificates.issue import write_private_file
from webhook.certificates.rotation import CertificateSpec, SecretData, find_valid_leaf, rotate_certificates
from webhook.kube.client import STRATEGIC_MERGE_PATCH, ApiError, Client, Resource
from webhook.kube.informer import Informer
from webhook.kube.resources import MUTATING_WEBHOOKS, SECRETS, VALIDATING_WEBHOOKS
from webhook.options import Options

log = logging.getLogger(__name__)

_MAX_RESYNC_INTERVAL_SECONDS = 30
_RETRY_DELAY_SECONDS = 0.5


class _ClientConfig(Struct, rename="camel"):
    ca_bundle: bytes = b""


class _Webhook(Struct, rename="camel"):
    name: str
    client_config: _ClientConfig


class _Manifest(Struct):
    """A Secret, which has `data`, or a webhook configuration, which has `webhooks`."""

    metadata: ObjectMeta
    data: dict[str, bytes] = {}
    webhooks: list[_Webhook] = []


class _PemObject(CachedObject, kw_only=True):
    """`content` is a Secret's data by key, or a webhook configuration's CA bundles by webhook name."""

    content: dict[str, bytes]


def _parse_object(raw: bytes | Raw) -> _PemObject:
    manifest = msgspec.json.decode(raw, type=_Manifest)
    bundles = {webhook.name: webhook.client_config.ca_bundle for webhook in manifest.webhooks}
    return _PemObject(**get_identity_fields(manifest.metadata), content=manifest.data or bundles)


class CertificateController:
    def __init__(self, client: Client, options: Options, serving_file: Path) -> None:
        self._client, self._serving_file = client, serving_file
        self._secret_key = Key(options.namespace, f"{options.name}-tls")
        self._spec = CertificateSpec(
            hosts=[f"{options.name}.{options.namespace}.svc"],
            ca_lifetime_seconds=options.ca_lifetime,
            leaf_lifetime_seconds=options.cert_lifetime,
        )
        self._wakeup = Event()
        self._secret_informer = self._create_informer(SECRETS, *self._secret_key)
        self._configuration_informers = [
            self._create_informer(resource, "", options.name)
            for resource in (MUTATING_WEBHOOKS, VALIDATING_WEBHOOKS)
        ]
        self._served_data: SecretData = {}

    def run(self, spawn: Callable[[Callable[[], None]], Any]) -> None:
        """Start the informers with `spawn`, then reconcile periodically and on each change. Never returns."""
        informers = [self._secret_informer, *self._configuration_informers]
        for informer in informers:
            spawn(informer.run)
        for informer in informers:
            informer.has_synced.wait()
        while True:
            self._wakeup.clear()
            try:
                self._reconcile_certificates()
                delay_seconds = min(_MAX_RESYNC_INTERVAL_SECONDS, self._spec.min_lifetime_seconds / 60)
            except ApiError as error:
                if not error.is_race:
                    log.warning("cannot update the certificates", extra={"cause": str(error)})
                delay_seconds = _RETRY_DELAY_SECONDS
            self._wakeup.wait(delay_seconds)

    def _create_informer(self, resource: Resource, namespace: str, name: str) -> Informer[_PemObject]:
        return Informer(
            self._client,
            resource,
            parse=_parse_object,
            on_change=lambda *_: self._wakeup.set(),
            namespace=namespace,
            query={"fieldSelector": f"metadata.name={name}"},
        )

    def _get_cached_data(self) -> SecretData:
        secret = self._secret_informer.by_key.get(self._secret_key)
        return secret.content if secret else {}

    def _list_stale_configurations(
        self, bundle: bytes | None
    ) -> list[tuple[Informer[_PemObject], _PemObject]]:
        """Return each webhook configuration, with its informer, that has a CA bundle other than `bundle`."""
        return [
            (informer, configuration)
            for informer in self._configuration_informers
            for configuration in informer.by_uid.values()
            if set(configuration.content.values()) - {bundle}
        ]

    def _reconcile_certificates(self) -> None:
        cached, now = self._get_cached_data(), time.time()
        stale_configurations = self._list_stale_configurations(cached.get("ca.crt"))
        # If the Secret was cleared, the certificate being served stays trusted while a new CA is rolled out.
        current = (
            cached if find_valid_leaf(cached, self._spec.hosts, now) else {**cached, **self._served_data}
        )
        desired = rotate_certificates(current, self._spec, now, is_published=not stale_configurations)
        if desired != cached:
            self._write_secret(desired)
            return
        if stale_configurations:
            # The cached Secret may be stale, rather than the configurations.
            self._secret_informer.refresh_object(self._secret_key)
            if self._get_cached_data() != cached:
                return
            for informer, configuration in stale_configurations:
                self._inject_bundle(informer, configuration, cached["ca.crt"])
        if cached["tls.crt"] != self._served_data.get("tls.crt"):
            write_private_file(self._serving_file, cached["tls.crt"] + cached["tls.key"])
        self._served_data = {key: cached[key] for key in ("ca.crt", "tls.crt", "tls.key")}

    def _write_secret(self, data: SecretData) -> None:
        """Write `data` to the Secret. If the cached Secret is stale, only refresh it."""
        namespace, name = self._secret_key
        cached = self._get_cached_data()
        raw = self._client.find_object(SECRETS, namespace, name)
        if raw is None:
            raw = self._client.create(
                SECRETS.build_path(namespace), {"metadata": {"name": name}, "data": data}
            )
        elif _parse_object(raw).content != cached:
            self._secret_informer.upsert_object(raw)
            return
        else:
            secret = msgspec.json.decode(raw) | {"data": data}
            raw = self._client.replace(SECRETS.build_path(namespace, name), secret)
        self._secret_informer.upsert_object(raw)
        log.info("updated the certificate Secret")

    def _inject_bundle(
        self, informer: Informer[_PemObject], configuration: _PemObject, bundle: bytes
    ) -> None:
        webhooks = [{"name": name, "clientConfig": {"caBundle": bundle}} for name in configuration.content]
        patch = {"metadata": {"resourceVersion": str(configuration.version)}, "webhooks": webhooks}
        path = informer.resource.build_path(name=configuration.name)
        informer.upsert_object(self._client.patch(path, patch, STRATEGIC_MERGE_PATCH))
