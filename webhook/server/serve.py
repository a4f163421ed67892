"""The gunicorn application, which runs the admission workers and the background process."""

import gc
import logging
import os
import socket
import ssl
from pathlib import Path
from typing import Any

import gevent
from gunicorn.app.base import BaseApplication
from gunicorn.glogging import Logger

from webhook.admission.lister import Lister
from webhook.kube.client import create_client
from webhook.options import Options
from webhook.server.app import create_app
from webhook.server.background import SERVING_FILE
from webhook.server.lookups import LiveLister
from webhook.server.metrics import AdmissionMetrics
from webhook.server.tls import ServingCertificate
from webhook.server.workers import MAX_CONNECTIONS, Worker

log = logging.getLogger(__name__)

# The API server closes an idle connection after 90 s. Closing it first could race with a new request.
_KEEP_ALIVE_SECONDS = 120
# A child without a heartbeat for this long is killed and replaced.
_HEARTBEAT_TIMEOUT_SECONDS = 15
# The time allowed for the reviews that are in flight when the drain ends.
_SHUTDOWN_GRACE_SECONDS = 5


class _PropagatingLogger(Logger):  # type: ignore[misc]
    """Sends gunicorn's warnings and errors to the root handler, and disables its access log."""

    def setup(self, cfg: Any) -> None:
        self.loglevel = logging.WARNING
        self.error_log.propagate = True

    def access(self, *_: Any) -> None:
        pass


class Server(BaseApplication):  # type: ignore[misc]
    def __init__(self, options: Options, runtime_directory: Path, standalone_lister: Lister) -> None:
        """Raise ValueError, before any fork, if a file or port in `options` is unusable."""
        self.options = options
        self.runtime_directory = runtime_directory
        self._standalone_lister = standalone_lister
        # In a child process, that child's own worker.
        self._worker: Worker | None = None
        # A background process starts only after the previous one exits, so it may resume that one's Lease.
        self.identity = f"{socket.gethostname()}_{os.getpid()}_{os.urandom(4).hex()}"
        if options.in_cluster:
            create_client(options.kubeconfig)
        self.certificate = _load_certificate(options, runtime_directory)
        self.metrics_listener = (
            _create_listener(options.host, options.metrics_port) if options.metrics_port else None
        )
        # gunicorn would retry a failed bind for 5 s and then log an unspecific error.
        _create_listener(options.host, options.port).close()
        super().__init__()

    def load_config(self) -> None:
        options = self.options
        host = f"[{options.host}]" if ":" in options.host else options.host
        settings = {
            "bind": f"{host}:{options.port}",
            "workers": options.workers + 1,
            "worker_class": Worker,
            # gunicorn stops accepting at this limit, so it exceeds the one at which the worker evicts.
            "worker_connections": 2 * MAX_CONNECTIONS,
            "logger_class": _PropagatingLogger,
            "keepalive": _KEEP_ALIVE_SECONDS,
            "timeout": _HEARTBEAT_TIMEOUT_SECONDS,
            "graceful_timeout": int(options.drain) + _SHUTDOWN_GRACE_SECONDS,
            "worker_tmp_dir": str(self.runtime_directory),
            "control_socket_disable": True,
            # Installing the C parser requires a compiler.
            "http_parser": "python",
            # There is no reverse proxy, so no forwarding headers are trusted.
            "secure_scheme_headers": {},
            "forwarder_headers": "",
            # With no such headers the allowlist has no effect, and "*" skips parsing the peer's address.
            "forwarded_allow_ips": "*",
            "pre_fork": self._prepare_fork,
            "when_ready": lambda _: log.info("serving", extra={"address": f"https://{host}:{options.port}"}),
        }
        for name, value in settings.items():
            self.cfg.set(name, value)

    def load(self) -> object:
        """Return this child's WSGI application, or None in the background process."""
        if self._worker and self._worker.is_background:
            return None
        options, metrics, lister = self.options, AdmissionMetrics(), self._standalone_lister
        if options.in_cluster:
            lister = LiveLister(create_client(options.kubeconfig), options.policy, metrics)
            # The worker exits if the informer does, because its namespaces would become stale.
            gevent.spawn(lister.namespaces.run).link(lambda _: setattr(self._worker, "alive", False))
        return create_app(
            lister,
            options.policy,
            metrics,
            find_unready_reason=self._find_unready_reason,
            requires_client_certificate=options.client_ca is not None,
        )

    def _prepare_fork(self, master: Any, worker: Worker) -> None:
        worker.is_background = not any(sibling.is_background for sibling in master.WORKERS.values())
        self._worker = worker
        # The garbage collector would otherwise write to every object, and so defeat copy-on-write.
        gc.freeze()

    def _find_unready_reason(self) -> str | None:
        if self._worker and self._worker.is_draining:
            return "shutting down"
        return None if self.certificate.is_valid() else "the serving certificate has expired"


def _load_certificate(options: Options, runtime_directory: Path) -> ServingCertificate:
    if options.client_ca:
        try:
            ssl.create_default_context(cafile=options.client_ca)
        except OSError as error:
            raise ValueError(f"cannot load a CA certificate from {options.client_ca}: {error}") from None
    if options.cert_dir is None:
        # The certificate controller writes this file later.
        path = runtime_directory / SERVING_FILE
        return ServingCertificate(certificate_file=path, key_file=path, client_ca_file=options.client_ca)
    certificate = ServingCertificate(
        certificate_file=options.cert_dir / "tls.crt",
        key_file=options.cert_dir / "tls.key",
        client_ca_file=options.client_ca,
    )
    try:
        certificate.load_files()
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load tls.crt and tls.key from {options.cert_dir}: {error}") from None
    return certificate


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ValueError(f"cannot listen on {host}:{port}: {error.strerror}") from None
