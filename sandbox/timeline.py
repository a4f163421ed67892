"""Pod release and bind times, recorded from one watch. Polling would be less precise and would add load."""

import collections
import contextlib
import threading
import time

from sandbox.api import TRANSIENT_ERRORS
from sandbox.namespace import is_bound, is_gated


class PodTimeline:
    """A context manager that records pod changes from the time it is entered.

    `first_seen_at`, `released_at` and `bound_at` map a Job's name to {pod name: monotonic time}. A pod is
    released when it is first observed without the scheduling gate.
    """

    def __init__(self, api):
        self._api, self._closed = api, False
        self.first_seen_at, self.released_at, self.bound_at = (
            collections.defaultdict(dict) for _ in range(3)
        )

    def __enter__(self):
        _, resource_version = self._api.list_with_version("Pod", fields="metadata.name=none")
        threading.Thread(
            target=self._watch_pods, args=[resource_version], name="timeline", daemon=True
        ).start()
        return self

    def __exit__(self, *_):
        self._closed = True

    def _watch_pods(self, resource_version):
        while not self._closed:
            with contextlib.suppress(*TRANSIENT_ERRORS):
                for _, pod in self._api.watch(
                    "Pod", resource_version=resource_version, labels="job-name", timeout=3600
                ):
                    if self._closed:
                        return
                    self._record_pod(pod, time.monotonic())
            # Relist, because a watch from an expired resource version would fail on every retry.
            with contextlib.suppress(*TRANSIENT_ERRORS):
                pods, resource_version = self._api.list_with_version("Pod", labels="job-name")
                for pod in pods:
                    self._record_pod(pod, time.monotonic())
            time.sleep(0.1)

    def _record_pod(self, pod, now):
        job_name, pod_name = pod["metadata"]["labels"]["job-name"], pod["metadata"]["name"]
        self.first_seen_at[job_name].setdefault(pod_name, now)
        if not is_gated(pod):
            self.released_at[job_name].setdefault(pod_name, now)
        if is_bound(pod):
            self.bound_at[job_name].setdefault(pod_name, now)
