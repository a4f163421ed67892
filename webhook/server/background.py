"""The tasks of the background process: metrics, certificates, leader election and the controller.

They run in their own process so that reconciliation cannot delay an admission response.
"""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from gevent.event import Event
from gevent.pool import Group
from prometheus_client.core import GaugeMetricFamily, Metric

from webhook.certificates.controller import CertificateController
from webhook.controller.manager import Manager
from webhook.controller.metrics import collect_controller_metrics
from webhook.kube.client import Client, create_client
from webhook.kube.lease import LeaderElector
from webhook.options import Options
from webhook.server.metrics import create_metrics_server
from webhook.server.tls import ServingCertificate

log = logging.getLogger(__name__)

# The certificate and its key, in the runtime directory.
SERVING_FILE = "serving.pem"


class BackgroundTasks:
    def __init__(
        self, *, options: Options, runtime_directory: Path, certificate: ServingCertificate, identity: str
    ) -> None:
        # Set when any task returns or raises. The process then exits, and gunicorn starts a new one.
        self.task_exited = Event()
        self._options = options
        self._runtime_directory = runtime_directory
        self._certificate = certificate
        self._identity = identity
        self._replica_tasks, self._leader_tasks = Group(), Group()
        self._manager: Manager | None = None
        self._elector: LeaderElector | None = None

    def start(self, metrics_listener: Any) -> None:
        options = self._options
        if metrics_listener:
            create_metrics_server(metrics_listener, self._runtime_directory, self._collect_metrics).start()
        if not options.in_cluster:
            return
        client = create_client(options.kubeconfig)
        if options.cert_dir is None:
            controller = CertificateController(client, options, self._runtime_directory / SERVING_FILE)
            spawn = partial(self._spawn_task, self._replica_tasks)
            spawn(partial(controller.run, spawn))
        self._elector = LeaderElector(
            client, namespace=options.namespace, name=options.name, identity=self._identity
        )
        self._spawn_task(self._leader_tasks, partial(self._run_election, client, self._elector))

    def stop_leading(self) -> None:
        """Stop the election and the controller, then release the Lease."""
        self._leader_tasks.kill(timeout=1)
        self._manager = None
        if self._elector:
            self._elector.release()

    def _run_election(self, client: Client, elector: LeaderElector) -> None:
        """Acquire the Lease, start the controller, and return when the Lease is lost."""
        elector.acquire()
        log.info("became the leader")
        self._manager = Manager(client.with_write_fence(elector.is_leader), self._options)
        spawn = partial(self._spawn_task, self._leader_tasks)
        spawn(partial(self._manager.run, spawn))
        elector.renew_until_lost()
        log.warning("lost the lease")

    def _spawn_task(self, group: Any, task: Callable[[], object]) -> None:
        def run_task() -> None:
            try:
                task()
            except Exception:
                log.exception("a background task failed")
            self.task_exited.set()

        group.spawn(run_task)

    def _collect_metrics(self) -> Iterator[Metric]:
        if expires_at := self._certificate.load_expiry_time():
            name = "muster_certificate_expiry_timestamp_seconds"
            yield GaugeMetricFamily(name, "When the serving certificate expires", expires_at)
        yield from collect_controller_metrics(self._manager)
