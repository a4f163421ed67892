"""One pod of muster's Deployment, as local processes."""

import contextlib
import http.client
import signal
import ssl

import psutil
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from sandbox.api import wait_until
from sandbox.process import find_free_port


class Replica:
    """Serves on `host`:`port`. Created by `Installation.start_replica`, and never restarted automatically."""

    def __init__(self, container, host, port, *, server=None, env=None):
        self.container, self.name = container, container.name
        self.host, self.port, self.metrics_port = host, port, find_free_port(host)
        self._options = {"server": server, "env": env}
        # Like a kubelet's probe, this does not verify the certificate.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        self._probe_context = context
        self.process = None

    def start(self, wait=True):
        """Start the replica, also after `stop` or `kill`. If `wait`, block until it is ready."""
        flags = [f"--host={self.host}", f"--port={self.port}", f"--metrics-port={self.metrics_port}"]
        self.process = self.container.run(*flags, **self._options)
        if wait:
            self.wait_until_ready()

    def wait_until_ready(self, timeout=60):
        wait_until(
            lambda: self.process.check_running() or self.is_ready(),
            timeout,
            description=f"{self.name} to be ready",
        )

    def stop(self, wait=True):
        """Send SIGTERM. If `wait`, send SIGKILL after the grace period and return the exit code."""
        self.process.terminate()
        return self.process.wait(self.container.grace_period_seconds) if wait else None

    def kill(self):
        """Send SIGKILL to all the replica's processes."""
        self.process.kill()

    def pause_processes(self):
        self.process.signal_process_group(signal.SIGSTOP)

    def resume_processes(self):
        self.process.signal_process_group(signal.SIGCONT)

    @property
    def alive(self):
        return self.process is not None and self.process.alive

    @property
    def pid(self):
        """The PID of the gunicorn master."""
        return self.process.pid

    def list_pids(self):
        """Return the master's PID, followed by those of its descendants."""
        return [self.pid, *(child.pid for child in psutil.Process(self.pid).children(recursive=True))]

    def measure_pss_mib(self):
        """Return the total proportional set size of the replica's processes."""
        return sum(psutil.Process(pid).memory_full_info().pss for pid in self.list_pids()) / 2**20

    def read_logs(self):
        """Return all the replica's output, including that from before a restart."""
        return self.container.log.read_text(errors="replace")

    def get_probe_status(self, path):
        """Return the HTTP status of `path`, or None if there is no response within 3 s."""
        connection = http.client.HTTPSConnection(self.host, self.port, timeout=3, context=self._probe_context)
        with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
            connection.request("GET", path, headers={"Connection": "close"})
            response = connection.getresponse()
            response.read()
            return response.status
        return None

    def is_ready(self):
        return self.alive and self.get_probe_status("/readyz") == 200

    def fetch_metrics(self):
        """Return {sample name: [(labels, value), ...]}."""
        url = f"http://{self.host}:{self.metrics_port}/metrics"
        samples = {}
        for family in text_string_to_metric_families(urllib3.request("GET", url, timeout=10).data.decode()):
            for sample in family.samples:
                samples.setdefault(sample.name, []).append((sample.labels, sample.value))
        return samples

    def fetch_metric(self, name, **labels):
        """Return the sum of the samples of `name` that have all of `labels`."""
        return sum(
            value
            for sample_labels, value in self.fetch_metrics().get(name, [])
            if labels.items() <= sample_labels.items()
        )
