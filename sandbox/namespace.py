"""A test's namespace, with a node pool that only its pods can use.

    namespace.add_nodes(2, gpus=4)
    job = namespace.create(manifests.build_job("train", 8, gpus=1, settings={"min-members": "all"}))
    namespace.wait_for_phase(job, "Running")
    namespace.finish_pods(job)

A `target` parameter is a stored workload, pod or Gang, or a group name.
"""

import contextlib
import secrets

from sandbox import manifests
from sandbox.api import ApiError, wait_until

GROUP_LABEL = "muster.dev/group"
GROUP_SIZE_KEY = "muster.dev/group-size"
CREATED_AT_KEY = "muster.dev/created-at"
SCHEDULING_GATE = "muster.dev/gang"


def get_muster_metadata(obj):
    """Return the `muster.dev/` labels and annotations of `obj` in one dict."""
    metadata_values = obj["metadata"].get("labels", {}) | obj["metadata"].get("annotations", {})
    return {key: value for key, value in metadata_values.items() if key.startswith("muster.dev/")}


def is_gated(pod):
    """Return whether `pod` has muster's scheduling gate."""
    return {"name": SCHEDULING_GATE} in pod["spec"].get("schedulingGates", [])


def is_bound(pod):
    return "nodeName" in pod["spec"]


def is_running(pod):
    return pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]


class NamespaceFixture:
    """Creates the namespace `name`, with the client `api`. `options` are those of `build_namespace`.

    The node pool starts empty. The API server adds the pool's selector to every pod, so manifests need none.
    """

    def __init__(self, control_plane, kubelet, *, pool=None, **options):
        self.control_plane, self.kubelet = control_plane, kubelet
        self.name = f"test-{secrets.token_hex(4)}"
        self.pool = pool or self.name
        self.api = control_plane.api.with_namespace(self.name)
        self._nodes, self._siblings = [], []
        self.namespace_object = self.api.create(
            manifests.build_namespace(self.name, pool=self.pool, **options)
        )

    def close(self):
        """Delete the namespace and the nodes, without waiting."""
        for sibling in self._siblings:
            sibling.close()
        for obj in (self.namespace_object, *self._nodes):
            with contextlib.suppress(ApiError):  # the test may have deleted it
                self.api.delete(obj)

    def create_sibling(self, *, share_nodes=True, **options):
        """Return a namespace that closes with this one. Unless `share_nodes`, it has its own empty pool."""
        self._siblings.append(
            NamespaceFixture(
                self.control_plane, self.kubelet, pool=self.pool if share_nodes else None, **options
            )
        )
        return self._siblings[-1]

    def add_nodes(self, count=1, **options):
        """Add `count` nodes to the pool and return them. `options` are those of `manifests.build_node`."""
        nodes = self.kubelet.add_nodes(count, f"{self.name}-{len(self._nodes)}", pool=self.pool, **options)
        self._nodes += nodes
        return nodes

    def create(self, obj, **options):
        return self.api.create(obj, **options)

    def run_kubectl(self, *args, **options):
        return self.control_plane.run_kubectl(f"--namespace={self.name}", *args, **options)

    def list_pods(self, target=None, predicate=None):
        """Return the pods that satisfy `predicate`, from `target` or else from the whole namespace.

        Pods that `target` owns indirectly, as a Deployment or CronJob does, are included.
        """
        pods = self.api.list("Pod")
        if isinstance(target, str) or (target and target["kind"] == "Gang"):
            pods = [pod for pod in pods if _get_group_name(pod) == _get_name(target)]
        elif target:
            workload_uids = self._get_workload_uids(target)
            pods = [
                pod
                for pod in pods
                if pod["metadata"]["uid"] in workload_uids or _get_owner_uids(pod) & workload_uids
            ]
        return [pod for pod in pods if predicate is None or predicate(pod)]

    def wait_for_pods(self, target, count, predicate=None, timeout=30):
        """Wait until `list_pods(target, predicate)` returns exactly `count` pods, and return them."""
        description = f"{count} pods ({getattr(predicate, '__name__', 'any')})"
        return wait_until(
            lambda: self.list_pods(target, predicate),
            timeout,
            predicate=lambda pods: len(pods) == count,
            description=description,
        )

    def finish_pods(self, target=None, exit_code=0):
        """Make the running pods of `target`, or of the whole namespace, exit with `exit_code`."""
        for pod in self.list_pods(target, is_running):
            self.kubelet.finish_pod(pod, exit_code)

    def list_gangs(self):
        return self.api.list("Gang")

    def find_gang(self, target):
        """Return the current Gang of `target` (the newest if it has several), or None."""
        if isinstance(target, str) or target["kind"] == "Gang":
            return self.api.find_object("Gang", _get_name(target))
        workload_uids, group_names = (
            self._get_workload_uids(target),
            {_get_group_name(pod) for pod in self.list_pods(target)},
        )
        gangs = [
            gang
            for gang in self.list_gangs()
            if _get_name(gang) in group_names
            or workload_uids
            & (
                _get_owner_uids(gang)
                | {workload["uid"] for workload in gang.get("status", {}).get("workloads", [])}
            )
        ]
        return max(gangs, key=lambda gang: gang["spec"]["createdAt"], default=None)

    def wait_for_gang(self, target, predicate=None, timeout=30, *, message=None, **status):
        """Wait until the Gang of `target` has the given `status` fields and satisfies `predicate`; return it.

        `message` must be a substring of `status.message`. An absent status field compares equal to 0.
        """

        def matches_gang(gang):
            actual_status = (gang or {}).get("status", {})
            has_fields = all(actual_status.get(key, 0) == value for key, value in status.items())
            return (
                gang
                and has_fields
                and (message or "") in actual_status.get("message", "")
                and (not predicate or predicate(gang))
            )

        description = f"a Gang with {status}" + (f" whose message contains {message!r}" if message else "")
        return wait_until(
            lambda: _strip_managed_fields(self.find_gang(target)),
            timeout,
            predicate=matches_gang,
            description=description,
        )

    def wait_for_phase(self, target, phase, message=None, timeout=30):
        return self.wait_for_gang(target, timeout=timeout, message=message, phase=phase)

    def list_events(self, obj=None, reason=None):
        """Return the namespace's Events, optionally filtered by the stored object `obj` and by `reason`."""
        fields = [f"involvedObject.uid={obj['metadata']['uid']}"] if obj else []
        return self.api.list("Event", fields=",".join(fields + ([f"reason={reason}"] if reason else [])))

    def wait_for_event(self, obj, reason, message="", timeout=30):
        """Wait for an Event about `obj` with `reason` whose message contains `message`, and return it."""

        def filter_events(events):
            return [event for event in events if message in event["message"]]

        description = f"a {reason} Event whose message contains {message!r}"
        return filter_events(
            wait_until(
                lambda: self.list_events(obj, reason),
                timeout,
                predicate=filter_events,
                description=description,
            )
        )[-1]

    def _get_workload_uids(self, obj):
        """Return the UIDs of the workload `obj` and of the built-in workloads that it owns."""
        uid = obj["metadata"]["uid"]
        child_kinds = {
            "Deployment": "ReplicaSet",
            "CronJob": "Job",
            "JobSet": "Job",
            "LeaderWorkerSet": "StatefulSet",
        }
        children = self.api.list(child_kinds[obj["kind"]]) if obj["kind"] in child_kinds else []
        return {uid} | {child["metadata"]["uid"] for child in children if uid in _get_owner_uids(child)}


def _get_name(target):
    return target if isinstance(target, str) else target["metadata"]["name"]


def _get_group_name(pod):
    return pod["metadata"].get("labels", {}).get(GROUP_LABEL)


def _get_owner_uids(obj):
    return {owner["uid"] for owner in obj["metadata"].get("ownerReferences", [])}


def _strip_managed_fields(obj):
    """Return `obj` without `managedFields`, which would fill most of a failure message."""
    if obj:
        obj["metadata"].pop("managedFields", None)
    return obj
