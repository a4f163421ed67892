"""Holds, resumes and restarts workloads by annotations on the user's own objects."""

from collections.abc import Iterator

from webhook.api import names
from webhook.api.gang import FINISHED_PHASES, Phase
from webhook.api.kinds import POD
from webhook.api.meta import Json, ObjectMeta, ObjectReference
from webhook.api.times import parse_timestamp
from webhook.kubectl.cluster import ClusterClient
from webhook.kubectl.errors import CommandError
from webhook.kubectl.queue import format_workload
from webhook.kubectl.targets import ResolvedTarget


def hold_target(cluster: ClusterClient, resolved: ResolvedTarget) -> Iterator[str]:
    """Set the hold annotation on the objects of `resolved`, yielding output lines."""
    target, gangs = resolved.target, resolved.gangs
    if gangs and all(gang.status.phase in FINISHED_PHASES for gang in gangs) and not resolved.reference:
        raise CommandError(f"{target} has finished")
    for reference in _list_objects_to_patch(cluster, resolved):
        cluster.patch_metadata(reference, {"annotations": {names.HOLD: "true"}})
        yield f"{reference.kind.lower()}/{reference.name} held"
    if any(gang.status.scheduled for gang in gangs):
        yield "Its running pods are not affected. Only pods that have not started are held."
    elif target.creates_independent_runs:
        yield "It continues to create Jobs, and each of them is held."
    elif not gangs:
        yield f"It has no Gang. A hold takes effect only in a namespace labelled {names.ENABLED}=true."


def resume_target(cluster: ClusterClient, resolved: ResolvedTarget) -> Iterator[str]:
    """Remove the hold from the objects of `resolved`, and restart its Inactive Gangs. Yield output lines."""
    eviction_times = [
        gang.status.evicted_at for gang in resolved.gangs if gang.status.phase == Phase.INACTIVE
    ]
    # A user may not patch Gangs. The annotation has the eviction's time, so that it cannot undo a later one.
    annotations = {names.RESUME: max(eviction_times, key=parse_timestamp)} if eviction_times else {}
    for reference in _list_objects_to_patch(cluster, resolved):
        cluster.patch_metadata(reference, _build_resume_patch(annotations))
        yield f"{reference.kind.lower()}/{reference.name} resumed"
    if pods_on_hold := _list_workload_pods_on_hold(cluster, resolved):
        for reference in pods_on_hold:
            cluster.patch_metadata(reference, _build_resume_patch({}))
        yield f"Its pods had {names.HOLD} too. If that is from its template, new pods will be held again."
    if eviction_times:
        yield "It was Inactive, and restarts at the back of the queue."
    if any(gang.status.phase == Phase.SUSPENDED and gang.spec.size for gang in resolved.gangs):
        yield "It is also suspended, and is queued once you unsuspend it."


def _build_resume_patch(annotations: dict[str, str]) -> Json:
    """Return the metadata patch that removes the hold and adds `annotations`."""
    return {"annotations": {names.HOLD: None, **annotations}, "labels": {names.HOLD: None}}


def _list_workload_pods_on_hold(cluster: ClusterClient, resolved: ResolvedTarget) -> list[ObjectReference]:
    """Return the pods that belong to a workload but have the hold label or annotation themselves."""
    return [
        _build_pod_reference(pod)
        for gang in resolved.gangs
        if gang.status.workloads and gang.status.on_hold
        for pod in cluster.list_unfinished_pods(gang)
        if pod.extract_values().get(names.HOLD) == "true"
    ]


def _build_pod_reference(metadata: ObjectMeta) -> ObjectReference:
    return ObjectReference(POD.api_version, POD.kind, metadata.name, metadata.uid)


def _list_objects_to_patch(cluster: ClusterClient, resolved: ResolvedTarget) -> list[ObjectReference]:
    """Return the workloads of `resolved.gangs`, or else their pods, or else the target object itself."""
    target, gangs = resolved.target, resolved.gangs
    workloads = list(dict.fromkeys(*gang.status.workloads for gang in gangs))
    if matching_workloads := list(filter(target.matches_reference, workloads)):
        return matching_workloads
    if workloads and resolved.reference:
        raise CommandError(f"{target} is a part of {format_workload(gangs[0])}; specify that instead")
    if workloads:
        return workloads
    if pods := [_build_pod_reference(pod) for gang in gangs for pod in cluster.list_unfinished_pods(gang)]:
        return pods
    if resolved.reference:
        return [resolved.reference]
    raise CommandError(f"{target} has no unfinished pod")
