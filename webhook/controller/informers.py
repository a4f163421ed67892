"""The watches that keep the store current, and live reads for decisions that must not use a stale cache."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec
from msgspec import Raw

from webhook.api import devices, names, volumes
from webhook.api.gang import Gang, parse_gang
from webhook.api.kinds import POD, Kind
from webhook.api.meta import Json, Key
from webhook.api.namespaces import Namespace, parse_namespace
from webhook.api.nodes import parse_node
from webhook.api.pods import Pod, parse_pod
from webhook.api.provisioning_requests import (
    DependentObject,
    parse_dependent_fields,
    parse_provisioning_request,
)
from webhook.api.resource_quotas import parse_resource_quota
from webhook.api.schedulers import GANG_SCHEDULERS
from webhook.api.workloads import Workload, parse_workload
from webhook.cache.dependencies import DependencyKind
from webhook.cache.store import Store, StoreListener
from webhook.controller.missed_pods import Registration, parse_registration
from webhook.controller.parallel import Task
from webhook.integrations.pod_groups import parse_pod_group
from webhook.kube import resources
from webhook.kube.client import Client, Resource
from webhook.kube.informer import Informer, SyncState
from webhook.options import Options

type EventHandler[T] = Callable[[T | None, T | None], None]

# Long enough for any list. After it the process restarts, and another replica may become the leader.
_LIST_TIMEOUT_SECONDS = 600


class Informers(StoreListener):
    def __init__(self, *, client: Client, options: Options, store: Store) -> None:
        self._client, self._options, self._store, policy = client, options, store, options.policy
        # Each handler gets an object's old and new versions, after the store has.
        self.pod_handlers: list[EventHandler[Pod]] = [store.set_pod]
        self.namespace_handlers: list[EventHandler[Namespace]] = [store.set_namespace]
        self.registration_handlers: list[EventHandler[Registration]] = [self._on_registration_event]
        self._was_registered = options.follow_registration

        watch = partial(Informer[Any], client)
        self.pods: Informer[Pod] = watch(
            resources.PODS,
            partial(parse_pod, object_selector=policy.object_selector),
            partial(_dispatch_event, self.pod_handlers),
            index_by_key=False,
        )
        self.gangs: Informer[Gang] = watch(resources.GANGS, parse_gang, store.set_gang)
        self._nodes = watch(resources.NODES, parse_node, store.set_node)
        self._namespaces = watch(
            resources.NAMESPACES,
            partial(parse_namespace, policy=policy),
            partial(_dispatch_event, self.namespace_handlers),
        )
        self._registration = watch(
            resources.MUTATING_WEBHOOKS,
            parse_registration,
            partial(_dispatch_event, self.registration_handlers),
            query={"fieldSelector": f"metadata.name={options.name}"},
            on_state_change=self._update_uninstalled,
        )
        self._others = [
            watch(resources.RESOURCE_QUOTAS, parse_resource_quota, store.set_quota, index_by_key=False),
            watch(
                resources.RESOURCE_SLICES,
                _with_json_decoding(devices.parse_resource_slice),
                store.set_resource_slice,
                optional=True,
            ),
        ]
        self._dependencies: dict[DependencyKind, Informer[Any]] = {}
        self._watch_dependencies()
        self.workloads: dict[Kind, Informer[Workload]] = {
            kind: watch(
                Resource.from_kind(kind),
                _with_json_decoding(partial(parse_workload, kind)),
                store.set_workload,
                optional="." in kind.api_version,
                index_by_key=False,
                on_state_change=partial(self._update_kind_access, kind),
            )
            for kind in policy.kinds.values()
            if kind is not POD
        }
        # By API version, which differs for each kind that muster creates.
        self.dependents: dict[str, Informer[Any]] = {}
        managed = {"labelSelector": names.MANAGED_BY_SELECTOR}
        self.pod_templates = self._watch_dependents(
            resources.POD_TEMPLATES, lambda obj: DependentObject(**parse_dependent_fields(obj)), managed
        )
        self.provisioning_requests = self._watch_dependents(
            resources.PROVISIONING_REQUESTS, parse_provisioning_request, managed
        )
        for api_version in {scheduler.pod_group_api for scheduler in GANG_SCHEDULERS.values()}:
            self._watch_dependents(Resource(api_version, "podgroups"), parse_pod_group, {})

    def _watch_dependencies(self) -> None:
        """They are all optional: without one, pods queue as if it had no objects that could block them."""
        store, parse_claim = self._store, _with_json_decoding(devices.parse_resource_claim)
        parse_class = _with_json_decoding(devices.parse_device_class)
        watches: dict[DependencyKind, tuple[Resource, Callable[[bytes | Raw], Any], EventHandler[Any]]] = {
            DependencyKind.VOLUME_CLAIM: (
                resources.PERSISTENT_VOLUME_CLAIMS,
                volumes.parse_volume_claim,
                store.set_volume_claim,
            ),
            DependencyKind.VOLUME: (resources.PERSISTENT_VOLUMES, volumes.parse_volume, store.set_volume),
            DependencyKind.STORAGE_CLASS: (
                resources.STORAGE_CLASSES,
                volumes.parse_storage_class,
                store.set_storage_class,
            ),
            DependencyKind.DEVICE_CLASS: (resources.DEVICE_CLASSES, parse_class, store.set_device_class),
            DependencyKind.CLAIM_TEMPLATE: (
                resources.RESOURCE_CLAIM_TEMPLATES,
                parse_claim,
                store.set_claim_template,
            ),
            DependencyKind.RESOURCE_CLAIM: (resources.RESOURCE_CLAIMS, parse_claim, store.set_resource_claim),
        }
        for kind, (resource, parse, on_change) in watches.items():
            self._dependencies[kind] = Informer(
                self._client,
                resource,
                parse,
                on_change,
                optional=True,
                # The store itself orders the deletion and re-creation of a storage object.
                index_by_key=resource.api_version == devices.API_VERSION,
                on_state_change=partial(self._update_kind_listed, kind),
            )
            self._update_kind_listed(kind)

    def _watch_dependents(
        self, resource: Resource, parse: Callable[[Json], Any], query: Json
    ) -> Informer[Any]:
        """They are listed again at each resync, so that a lost watch event leaks no object."""
        self.dependents[resource.api_version] = Informer(
            self._client,
            resource,
            _with_json_decoding(parse),
            partial(self._store.set_dependent, resource.api_version),
            query=query,
            optional="." in resource.api_version,
            relist_interval_seconds=self._options.sweep_interval,
        )
        return self.dependents[resource.api_version]

    def start(self, spawn: Callable[[Task], object]) -> None:
        """Return once every cache is filled. Pods are listed last, so that each is grouped only once."""
        stages: list[list[Informer[Any]]] = [
            [self._namespaces, self._registration, *self._others, *self._dependencies.values()],
            [self._nodes, self.gangs, *self.workloads.values(), *self.dependents.values()],
            [self.pods],
        ]
        for stage in stages:
            for informer in stage:
                spawn(informer.run)
            for informer in stage:
                if not informer.has_synced.wait(_LIST_TIMEOUT_SECONDS):
                    raise TimeoutError(f"could not list {informer.resource.plural}")

    def count_errors(self) -> int:
        informers: list[Informer[Any]] = [self.pods, self.gangs, self._nodes, *self.workloads.values()]
        return sum(informer.error_count for informer in informers)

    def has_listed_owner_kinds(self, gang: Gang) -> bool:
        """Return whether an owner that `gang` names, and that is not cached, is certain to be deleted."""
        kinds = map(self._options.policy.find_kind, filter(None, (*gang.status.workloads, gang.owner)))
        return all(
            self.workloads[kind].state is not SyncState.UNKNOWN for kind in kinds if kind in self.workloads
        )

    def refresh_group(self, key: Key) -> None:
        """Read live what an irreversible step depends on, since a watch can lag without any error."""
        self._namespaces.refresh_object(Key("", key.namespace))
        if self._was_registered:
            self._registration.refresh_object(Key("", self._options.name))
        for raw in self.fetch_pods(key):
            self.pods.upsert_object(raw)

    def fetch_pods(self, key: Key) -> Iterator[Raw]:
        """List the group's pods live, with all their fields."""
        if names.is_object_name(key.name, names.MAX_LABEL_LENGTH):
            path = resources.PODS.build_path(key.namespace)
            yield from self._client.list_objects(path, labelSelector=f"{names.GROUP}={key.name}")

    def on_missing_owner(self, kind: Kind) -> None:
        if kind in self.workloads:
            self.workloads[kind].retry_discovery()

    def _update_kind_access(self, kind: Kind) -> None:
        self._store.index.set_kind_forbidden(kind, self.workloads[kind].state is SyncState.FORBIDDEN)

    def _update_kind_listed(self, kind: DependencyKind) -> None:
        self._store.set_kind_listed(kind, self._dependencies[kind].state is SyncState.SYNCED)

    def _on_registration_event(self, _old: Registration | None, _new: Registration | None) -> None:
        self._was_registered = True
        self._update_uninstalled()

    def _update_uninstalled(self) -> None:
        self._store.set_uninstalled(self._was_registered and not self._registration.by_uid)


def _dispatch_event[T](handlers: list[EventHandler[T]], old: T | None, new: T | None) -> None:
    for handler in handlers:
        handler(old, new)


def _with_json_decoding(parse: Callable[[Json], Any]) -> Callable[[bytes | Raw], Any]:
    return lambda raw: parse(msgspec.json.decode(raw))
