"""Runs a standalone `muster serve` on loopback."""

import contextlib
import http.client
import json
import os
import ssl
import sys
import time

import psutil

from sandbox.manifests import build_pod
from sandbox.process import Process, find_free_port
from tests.support.reviews import build_review

JSON_HEADERS = {"Content-Type": "application/json"}
VALID_REVIEW = json.dumps(build_review(build_pod())).encode()


class StandaloneServer(Process):
    def __init__(self, directory, *flags):
        self.port = find_free_port()
        self.cert_directory, self.temporary_directory = directory / "certs", directory / "tmp"
        self.temporary_directory.mkdir()
        env = {key: value for key, value in os.environ.items() if not key.startswith(("MUSTER_", "KUBE"))}
        env |= {"HOME": str(directory), "TMPDIR": str(self.temporary_directory)}
        command = [sys.executable, "-m", "webhook", "serve", "--port", self.port, "--metrics-port", 0, *flags]
        super().__init__(command, directory / "log", env, directory)

    def open_connection(self, client_certificate=None):
        context = ssl.create_default_context(cafile=self.cert_directory / "ca.crt")
        if client_certificate:
            context.load_cert_chain(client_certificate)
        return contextlib.closing(
            http.client.HTTPSConnection("127.0.0.1", self.port, context=context, timeout=10)
        )

    def send_request(self, path, body=None, headers=JSON_HEADERS, client_certificate=None):
        """POST `body`, or GET if it is None, on a new connection. Return the status and the response text."""
        with self.open_connection(client_certificate) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def get_child_pids(self):
        return {child.pid for child in psutil.Process(self.pid).children()}


@contextlib.contextmanager
def run_server(directory, *flags):
    """Yield a `StandaloneServer` once it is ready, and kill it afterwards."""
    muster = StandaloneServer(directory, *flags)
    try:
        for _ in range(1200):
            muster.check_running()
            with contextlib.suppress(OSError):
                if muster.send_request("/readyz")[0] == 200 and len(muster.get_child_pids()) == 2:
                    break
            time.sleep(0.05)
        yield muster
    finally:
        muster.kill()
