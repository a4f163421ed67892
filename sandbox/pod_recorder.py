"""Records which pods were bound and which were stopped, from a watch that is independent of muster."""

import collections
import contextlib
import threading

from sandbox.api import TRANSIENT_ERRORS, assert_consistently, wait_until
from sandbox.namespace import is_bound

# Longer than the 1 s for which the Job controller batches pod events before it counts a failure.
JOB_SYNC_SECONDS = 1.5
_WATCH_TIMEOUT_SECONDS = 600


class WatchInterruptedError(Exception):
    """The recorder's watch ended, so its history is incomplete."""


class PodRecorder:
    """A context manager that records the pods of any namespace on the nodes of the fixture `namespace`.

    `fields` is an optional field selector that makes the watch cheaper. `initial_pods` lists the pods that
    were already bound on entry, which do not count as bindings.
    """

    def __init__(self, namespace, fields=None):
        self._api, self._node_prefix = namespace.control_plane.api, f"{namespace.name}-"
        self._fields, self._stop_event = fields, threading.Event()
        self._pods, self._bindings, self._stopped_pods = {}, [], []

    def __enter__(self):
        pods, resource_version = self._api.list_with_version("Pod", fields=self._fields)
        self.initial_pods = list(filter(self._is_recorded, pods))
        self._pods = {pod["metadata"]["uid"]: pod for pod in self.initial_pods}
        self._thread = threading.Thread(target=self._watch_pods, args=[resource_version], daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop_event.set()

    def list_bindings(self):
        """Return the workload name of each pod that was bound, in order."""
        self._wait_until_synced()
        return list(self._bindings)

    def list_stopped_pods(self):
        """Return the bound pods whose deletion began before they had finished, in order."""
        self._wait_until_synced()
        return list(self._stopped_pods)

    def count_stopped_pods(self):
        """Return {workload name: pod count} of `list_stopped_pods`."""
        return dict(collections.Counter(map(get_workload_name, self.list_stopped_pods())))

    def assert_stopped_pods(self, expected_counts, duration_seconds=JOB_SYNC_SECONDS):
        """Assert that `count_stopped_pods` equals `expected_counts` throughout `duration_seconds`."""
        assert_consistently(self.count_stopped_pods, duration_seconds, predicate=expected_counts.__eq__)

    def _is_recorded(self, pod):
        return is_bound(pod) and pod["spec"]["nodeName"].startswith(self._node_prefix)

    def _wait_until_synced(self):
        def get_versions(pods):
            return {pod["metadata"]["resourceVersion"] for pod in pods if self._is_recorded(pod)}

        def is_synced():
            if not self._thread.is_alive():
                raise WatchInterruptedError
            pods = self._api.list("Pod", fields=self._fields)
            return get_versions(pods) == get_versions(self._pods.copy().values())

        wait_until(is_synced, description="the recorder's watch to catch up")

    def _watch_pods(self, resource_version):
        with contextlib.suppress(*TRANSIENT_ERRORS):
            for event_type, pod in self._api.watch(
                "Pod", resource_version=resource_version, fields=self._fields, timeout=_WATCH_TIMEOUT_SECONDS
            ):
                if self._stop_event.is_set():
                    return
                if self._is_recorded(pod):
                    self._record_event(event_type, pod)

    def _record_event(self, event_type, pod):
        uid = pod["metadata"]["uid"]
        previous = self._pods.get(uid)
        if previous is None:
            self._bindings.append(get_workload_name(pod))
        elif (
            (event_type == "DELETED" or "deletionTimestamp" in pod["metadata"])
            and "deletionTimestamp" not in previous["metadata"]
            and previous["status"]["phase"] in ("Pending", "Running")
        ):
            self._stopped_pods.append(pod)
        if event_type == "DELETED":
            self._pods.pop(uid, None)
        else:
            self._pods[uid] = pod


def get_workload_name(pod):
    """Return the name of the Job or apps/v1 workload that `manifests` built for `pod`, else its own name."""
    labels = pod["metadata"].get("labels", {})
    return labels.get("job-name") or labels.get("app") or pod["metadata"]["name"]
