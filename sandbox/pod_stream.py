"""A continuous stream of pod creations, to check that an operation does not disrupt admission."""

import threading
import time

from sandbox import manifests
from sandbox.api import TRANSIENT_ERRORS, wait_until
from sandbox.namespace import GROUP_LABEL


class PodCreationStream:
    """A context manager. The creations are dry runs, which call both webhooks and persist nothing."""

    def __init__(self, api, client_count=3, interval_seconds=0.05):
        self.admitted, self.failures = [], []
        self._api, self._interval_seconds, self._stopped = api, interval_seconds, threading.Event()
        self._threads = [threading.Thread(target=self._create_pods, daemon=True) for _ in range(client_count)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        for thread in self._threads:
            thread.join()

    def assert_no_failures(self, operation):
        """Wait for 20 more creations, then fail if any so far was rejected or lacked the group label."""
        expected_count = len(self.admitted) + 20
        wait_until(
            lambda: self.failures or len(self.admitted) >= expected_count,
            description=f"creates after {operation}",
        )
        assert not self.failures, (
            f"{len(self.failures)} creates failed during {operation}: {self.failures[:3]}"
        )

    def _create_pods(self):
        while not self._stopped.wait(self._interval_seconds):
            try:
                pod = self._api.create(manifests.build_pod(), dry_run=True)
                self.admitted.append(pod["metadata"]["labels"][GROUP_LABEL])
            except (*TRANSIENT_ERRORS, KeyError) as error:
                self.failures.append(f"{time.strftime('%X')} {error!r}")
