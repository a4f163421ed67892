"""A fake kubelet for all simulated nodes: it reports pod status and runs no containers.

A bound pod becomes Running and Ready indefinitely. A deleted pod fails with exit code 143 and is then
removed. A pod fails with the reason DeadlineExceeded once activeDeadlineSeconds have passed since its
startTime, even if that field was added or lowered later. These pod annotations change that behaviour, and
keywords such as `manifests.build_pod(run_seconds=1)` set them:

    sandbox/init-seconds         stay Pending for this many seconds, with the init containers running
    sandbox/run-seconds          exit this many seconds after becoming Running
    sandbox/wait-for             count run-seconds only from when this many peers are Running or Succeeded
    sandbox/peers                the label whose value peers share (default: peers share an owner)
    sandbox/exit-code            exit with this code; a non-zero code makes the pod Failed
    sandbox/ready                "false": never become Ready
    sandbox/terminate-seconds    keep running for this many seconds after deletion or the deadline
    sandbox/terminate-exit-code  then exit with this code; 0 makes a deleted pod Succeeded
"""

import collections
import contextlib
import heapq
import itertools
import threading
import time
from datetime import datetime

from sandbox import manifests
from sandbox.api import TRANSIENT_ERRORS, ApiError

WORKER_COUNT = 4
_SIGTERM_EXIT_CODE = 143
_DEADLINE_STATUS = {
    "reason": "DeadlineExceeded",
    "message": "Pod was active on the node longer than the specified deadline",
}
# After any of these steps, a pod neither starts nor completes.
_STOP_STEPS = frozenset(("terminate", "expire", "exited"))


class FakeKubelet:
    """A context manager; run one per control plane. Each `pod` parameter is a stored pod."""

    def __init__(self, api):
        self._api = api
        self._stopped = threading.Event()
        self._heap_changed = threading.Condition()
        self._action_heap, self._sequence = [], itertools.count()
        self._steps_by_uid = {}  # the actions already scheduled for each pod, and "exited" once it has
        self._peers = collections.defaultdict(dict)

    def __enter__(self):
        for target in [self._watch_pods, *[self._run_worker] * WORKER_COUNT]:
            threading.Thread(target=target, name="kubelet", daemon=True).start()
        return self

    def __exit__(self, *_):
        with self._heap_changed:
            self._stopped.set()
            self._heap_changed.notify_all()

    def add_nodes(self, count, prefix="node", **options):
        """Create `count` nodes named `<prefix>-<index>`. `options` are those of `manifests.build_node`."""
        return [self._api.create(manifests.build_node(f"{prefix}-{i}", **options)) for i in range(count)]

    def finish_pod(self, pod, exit_code=0):
        """Report `pod` as Succeeded, or as Failed if `exit_code` is non-zero."""
        phase = "Failed" if exit_code else "Succeeded"
        return self._report_status(pod, phase, _build_terminated_state(exit_code), ready=False)

    def fail_pod(self, pod):
        return self.finish_pod(pod, 1)

    def set_pod_ready(self, pod, ready=True):
        """Report `pod` as Running, with its Ready condition set to `ready`."""
        return self._report_status(pod, "Running", _build_running_state(), ready)

    def _report_status(self, pod, phase, state, ready, resource_version=None, **status_fields):
        """`state` is that of the init containers if `phase` is Pending, and else of the other containers."""
        condition = {"status": str(ready), "lastTransitionTime": _format_current_time()}
        if phase == "Pending":
            init_state, state = state, {"waiting": {"reason": "PodInitializing"}}
        else:
            init_state = _build_terminated_state(0)
        status = {
            "phase": phase,
            "startTime": pod["status"].get("startTime", _format_current_time()),
            "conditions": [
                {"type": condition_type, **condition} for condition_type in ("ContainersReady", "Ready")
            ],
            "containerStatuses": _build_container_statuses(pod["spec"]["containers"], state, ready),
            **status_fields,
        }
        if _get_option(pod, "init-seconds"):
            init_containers = pod["spec"].get("initContainers", [])
            status["initContainerStatuses"] = _build_container_statuses(init_containers, init_state, False)
        metadata = {"uid": pod["metadata"]["uid"]} | (
            {"resourceVersion": resource_version} if resource_version else {}
        )
        return self._api.patch(
            pod, {"metadata": metadata, "status": status}, type="strategic", subresource="status"
        )

    def _start_pod(self, pod):
        # The resourceVersion precondition prevents overwriting a status that a test set directly.
        # After a conflict, the watch delivers the newer pod.
        phase = "Pending" if _get_option(pod, "init-seconds") else "Running"
        ready = phase == "Running" and _get_option(pod, "ready") != "false"
        self._report_status(pod, phase, _build_running_state(), ready, pod["metadata"]["resourceVersion"])

    def _get_steps(self, pod):
        """Return the steps of `pod`. A pod that has been removed counts as exited."""
        return self._steps_by_uid.get(pod["metadata"]["uid"], {"exited"})

    def _finish_initialization(self, pod):
        if not _STOP_STEPS & self._get_steps(pod):
            self.set_pod_ready(pod, _get_option(pod, "ready") != "false")

    def _complete_pod(self, pod):
        if not _STOP_STEPS & self._get_steps(pod):
            self.finish_pod(pod, int(_get_option(pod, "exit-code", 0)))

    def _expire_pod(self, pod):
        if not _STOP_STEPS & self._get_steps(pod):
            self._schedule_once("expire", self._report_expiry, pod, _get_option(pod, "terminate-seconds", 0))

    def _report_expiry(self, pod):
        # The phase is Failed whatever the exit code.
        if "exited" not in self._get_steps(pod):
            state = _build_terminated_state(_get_termination_exit_code(pod))
            self._report_status(pod, "Failed", state, ready=False, **_DEADLINE_STATUS)

    def _terminate_pod(self, pod):
        with contextlib.suppress(LookupError):
            if "exited" not in self._steps_by_uid[pod["metadata"]["uid"]]:
                self.finish_pod(pod, _get_termination_exit_code(pod))
            # A propagation policy would replace the finalizer of a foreground deletion.
            self._api.delete(pod, propagation=None, grace_period_seconds=0, uid=pod["metadata"]["uid"])

    def _watch_pods(self):
        bound_selector = "spec.nodeName!="
        while not self._stopped.is_set():
            try:
                pods, resource_version = self._api.list_with_version("Pod", fields=bound_selector)
                live_uids = {pod["metadata"]["uid"] for pod in pods}
                self._steps_by_uid = {
                    uid: steps for uid, steps in self._steps_by_uid.items() if uid in live_uids
                }
                self._peers.clear()
                for pod in pods:
                    self._handle_pod_event("ADDED", pod)
                for event_type, pod in self._api.watch(
                    "Pod", resource_version=resource_version, fields=bound_selector, timeout=3600
                ):
                    if self._stopped.is_set():
                        return
                    self._handle_pod_event(event_type, pod)
            except TRANSIENT_ERRORS:
                self._stopped.wait(0.3)

    def _handle_pod_event(self, event_type, pod):
        uid, phase = pod["metadata"]["uid"], pod["status"]["phase"]
        is_terminating = event_type == "DELETED" or "deletionTimestamp" in pod["metadata"]
        steps = self._steps_by_uid.setdefault(uid, set())
        if phase in ("Succeeded", "Failed"):
            steps.update(("complete", "exited"))
        if event_type == "DELETED":
            del self._steps_by_uid[uid]
        elif is_terminating:
            delay_seconds = 0 if "exited" in steps else _get_option(pod, "terminate-seconds", 0)
            self._schedule_once("terminate", self._terminate_pod, pod, delay_seconds)
        elif phase == "Pending" and pod["status"].get("initContainerStatuses"):
            if init_seconds := _get_option(pod, "init-seconds"):
                self._schedule_once("initialize", self._finish_initialization, pod, init_seconds)
        elif phase == "Pending":
            self._schedule_action(0, self._start_pod, pod)
        if "startTime" in pod["status"] and (deadline_seconds := pod["spec"].get("activeDeadlineSeconds")):
            # The field can only be lowered, so the timer of its latest value is the first to expire.
            expires_at = datetime.fromisoformat(pod["status"]["startTime"]).timestamp() + deadline_seconds
            self._schedule_once(f"deadline {expires_at}", self._expire_pod, pod, expires_at - time.time())
        if _get_option(pod, "wait-for"):
            self._update_peers(pod, is_present=not is_terminating and phase in ("Running", "Succeeded"))
        elif phase == "Running" and (_get_option(pod, "run-seconds") or _get_option(pod, "exit-code")):
            self._schedule_once("complete", self._complete_pod, pod, _get_option(pod, "run-seconds", 0))

    def _update_peers(self, pod, is_present):
        """Add or remove `pod` among its peers, and schedule their completion once enough are present."""
        metadata, label = pod["metadata"], _get_option(pod, "peers")
        owners = tuple(owner["uid"] for owner in metadata.get("ownerReferences", []))
        key = (metadata["namespace"], label, metadata.get("labels", {}).get(label) if label else owners)
        peers, required_count = self._peers[key], int(_get_option(pod, "wait-for"))
        if is_present:
            peers[metadata["uid"]] = pod
            if len(peers) >= required_count:
                for peer in peers.values():
                    self._schedule_once(
                        "complete", self._complete_pod, peer, _get_option(peer, "run-seconds", 0)
                    )
        else:
            peers.pop(metadata["uid"], None)
            if not peers:
                del self._peers[key]

    def _schedule_once(self, step, action, pod, delay_seconds):
        steps = self._steps_by_uid.get(pod["metadata"]["uid"], {step})
        if step not in steps:
            steps.add(step)
            self._schedule_action(float(delay_seconds), action, pod)

    def _schedule_action(self, delay_seconds, action, pod):
        with self._heap_changed:
            heapq.heappush(
                self._action_heap, (time.monotonic() + delay_seconds, next(self._sequence), action, pod)
            )
            self._heap_changed.notify()

    def _wait_for_action(self):
        with self._heap_changed:
            while not self._stopped.is_set():
                delay_seconds = self._action_heap[0][0] - time.monotonic() if self._action_heap else None
                if delay_seconds is not None and delay_seconds <= 0:
                    self._heap_changed.notify()  # wake another worker to wait for the next action
                    return heapq.heappop(self._action_heap)[2:]
                self._heap_changed.wait(delay_seconds)
        return None

    def _run_worker(self):
        for action, pod in iter(self._wait_for_action, None):
            try:
                action(pod)
            except ApiError as error:
                if error.code not in (404, 409, 422):  # these mean that the pod was deleted or changed
                    self._schedule_action(0.3, action, pod)
            except TRANSIENT_ERRORS:
                self._schedule_action(0.3, action, pod)


def _get_option(pod, name, default=None):
    return pod["metadata"].get("annotations", {}).get(f"sandbox/{name}", default)


def _get_termination_exit_code(pod):
    return int(_get_option(pod, "terminate-exit-code", _SIGTERM_EXIT_CODE))


def _build_running_state():
    return {"running": {"startedAt": _format_current_time()}}


def _build_terminated_state(exit_code):
    reason = "Error" if exit_code else "Completed"
    return {"terminated": {"exitCode": exit_code, "reason": reason, "finishedAt": _format_current_time()}}


def _build_container_statuses(containers, state, ready):
    fields = {"imageID": "", "ready": ready, "restartCount": 0, "state": state}
    return [{"name": container["name"], "image": container["image"], **fields} for container in containers]


def _format_current_time():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
