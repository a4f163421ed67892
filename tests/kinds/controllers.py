"""Fake JobSet and LeaderWorkerSet controllers, which write the same sequences of objects as the real ones.

The control plane's Job and StatefulSet controllers and its garbage collector do everything else. Nothing runs
in the background: a test calls `reconcile_workload` repeatedly, and holds an intermediate state by not
calling it. The labels that LWS's pod webhook adds are absent.
"""

import hashlib
import json
import time

from sandbox.api import ApiError
from tests.kinds import children
from tests.kinds.children import LWS_PREFIX

JOBSET_PREFIX = "jobset.sigs.k8s.io/"
_REVISION_LABEL = LWS_PREFIX + "template-revision-hash"


def reconcile_workload(api, workload):
    """Reconcile the current version of the stored JobSet or LeaderWorkerSet `workload` once."""
    reconcile = {"JobSet": _reconcile_jobset, "LeaderWorkerSet": _reconcile_lws}[workload["kind"]]
    workload = api.find_object(workload)
    if workload and not _is_deleting(workload):
        try:
            reconcile(api, workload)
        except ApiError as error:
            if error.code not in (404, 409):  # these mean that an object changed after it was read
                raise


def _reconcile_jobset(api, jobset):
    spec, status = jobset["spec"], jobset.get("status", {})
    jobs = api.list("Job", labels=f"{JOBSET_PREFIX}jobset-uid={jobset['metadata']['uid']}")
    if status.get("terminalState"):
        _delete_in_foreground(api, [job for job in jobs if not _is_finished(job)])
        return
    attempt = str(status.get("restarts", 0))
    current_jobs = [job for job in jobs if _get_label(job, JOBSET_PREFIX + "restart-attempt") == attempt]
    old_jobs = [job for job in jobs if job not in current_jobs]
    _delete_in_foreground(api, old_jobs)
    job_counts = {entry["name"]: _count_jobs(entry["name"], current_jobs) for entry in spec["replicatedJobs"]}
    new_status = status | _compute_jobset_status(jobset, job_counts)
    if new_status != status:
        api.patch_status(jobset, new_status)
    is_blocked = old_jobs and spec.get("failurePolicy", {}).get("restartStrategy") == "BlockingRecreate"
    if is_blocked or new_status.get("terminalState") or str(new_status["restarts"]) != attempt:
        return
    is_suspended, job_names = spec.get("suspend", False), {job["metadata"]["name"] for job in jobs}
    for job in children.build_jobset_jobs(jobset, _list_startable_entries(spec, job_counts)):
        if job["metadata"]["name"] not in job_names:
            api.create(job | {"spec": job["spec"] | {"suspend": is_suspended}})
    for job in current_jobs:
        if not _is_finished(job) and job["spec"]["suspend"] != is_suspended:
            api.patch(job, {"spec": {"suspend": is_suspended}})


def _count_jobs(name, jobs):
    """Return the `replicatedJobsStatus` item `name`. A Job with only FailureTarget has not failed yet."""
    jobs = [job for job in jobs if _get_label(job, JOBSET_PREFIX + "replicatedjob-name") == name]
    unfinished_jobs = [job for job in jobs if not _is_finished(job)]
    return {
        "name": name,
        "ready": sum(map(_is_job_ready, unfinished_jobs)),
        "active": sum(job["status"].get("active", 0) > 0 for job in unfinished_jobs),
        "suspended": sum(job["spec"]["suspend"] for job in unfinished_jobs),
        "succeeded": sum(_has_condition(job, "Complete") for job in jobs),
        "failed": sum(_has_condition(job, "Failed") for job in jobs),
    }


def _compute_jobset_status(jobset, job_counts):
    spec, restart_count = jobset["spec"], jobset.get("status", {}).get("restarts", 0)
    status = {"restarts": restart_count, "replicatedJobsStatus": list(job_counts.values())}
    conditions = {}
    if any(counts["failed"] for counts in job_counts.values()):
        if restart_count < spec.get("failurePolicy", {}).get("maxRestarts", 0):
            status["restarts"] = status["restartsCountTowardsMax"] = restart_count + 1
            conditions["RestartingJobSet"] = True
        else:
            status["terminalState"] = "Failed"
    elif all(_has_reached(entry, "Complete", job_counts) for entry in spec["replicatedJobs"]):
        status["terminalState"] = "Completed"
    if "terminalState" in status:
        conditions[status["terminalState"]] = True
    elif spec.get("suspend") or _has_condition(jobset, "Suspended"):
        conditions["Suspended"] = spec.get("suspend", False)
    is_ready = all(_has_reached(entry, "Ready", job_counts) for entry in spec["replicatedJobs"])
    if _has_condition(jobset, "RestartingJobSet") and (is_ready or any(conditions.values())):
        conditions.setdefault("RestartingJobSet", False)
    return status | {"conditions": _merge_conditions(jobset, conditions)}


def _has_reached(entry, state, job_counts):
    """Return whether all Jobs of the `replicatedJobs` item `entry` are in `state`: Ready or Complete."""
    counts = job_counts[entry["name"]]
    return counts["succeeded"] + (counts["ready"] if state == "Ready" else 0) == entry.get("replicas", 1)


def _list_startable_entries(spec, job_counts):
    """Return the `replicatedJobs` items whose dependencies the current attempt's Jobs satisfy."""
    entries, startable_entries = {entry["name"]: entry for entry in spec["replicatedJobs"]}, []
    is_in_order = spec.get("startupPolicy", {}).get("startupPolicyOrder") == "InOrder"
    for entry in entries.values():
        dependencies = entry.get("dependsOn", [])
        if all(_has_reached(entries[item["name"]], item["status"], job_counts) for item in dependencies):
            startable_entries.append(entry)
        if is_in_order and not spec.get("suspend") and not _has_reached(entry, "Ready", job_counts):
            break
    return startable_entries


def _is_job_ready(job):
    spec, status = job["spec"], job["status"]
    pod_count = min(spec["parallelism"], spec.get("completions", spec["parallelism"]))
    return status.get("ready", 0) + status.get("succeeded", 0) >= pod_count


def _is_finished(job):
    return _has_condition(job, "Complete") or _has_condition(job, "Failed")


def _reconcile_lws(api, lws):
    """Supports the restart policy RecreateGroupOnPodRestart, and rolling updates of one group at a time."""
    name, template = lws["metadata"]["name"], lws["spec"]["leaderWorkerTemplate"]
    revision = hashlib.sha1(json.dumps(template, sort_keys=True).encode()).hexdigest()[:10]
    selector = f"{LWS_PREFIX}name={name}"
    statefulsets = {obj["metadata"]["name"]: obj for obj in api.list("StatefulSet", labels=selector)}
    pods = api.list("Pod", labels=selector)
    (desired_leaders,) = children.build_lws_leaders(lws, revision)
    if name not in statefulsets:
        api.create(desired_leaders)
        return
    ready_revisions = {}
    for leader in _list_owned(statefulsets[name], pods):
        if _is_deleting(leader):
            continue
        worker_sets = _list_owned(leader, statefulsets.values())
        group = [leader, *(*_list_owned(worker_set, pods) for worker_set in worker_sets)]
        if any(_is_deleting(pod) or _has_restarted(pod) for pod in group):
            _delete_in_foreground(api, [leader])
        elif len(group) == template.get("size", 1) and all(_has_condition(pod, "Ready") for pod in group):
            ready_revisions[leader["metadata"]["name"]] = _get_label(leader, _REVISION_LABEL)
        elif leader["metadata"]["name"] not in statefulsets:
            for worker_set in children.build_lws_workers(lws, leader):
                api.create(worker_set)
    updated_names = {leader_name for leader_name, value in ready_revisions.items() if value == revision}
    partition = _update_leaders(api, statefulsets[name], desired_leaders, updated_names)
    is_available = len(updated_names) == lws["spec"].get("replicas", 1)
    conditions = {"Available": is_available, "Progressing": not is_available}
    status = {
        "replicas": statefulsets[name]["status"]["replicas"],
        "readyReplicas": len(ready_revisions),
        "conditions": _merge_conditions(lws, conditions | {"UpdateInProgress": partition > 0}),
    }
    if not status.items() <= lws.get("status", {}).items():
        api.patch_status(lws, status)


def _update_leaders(api, leaders, desired_leaders, updated_names):
    """Apply `desired_leaders` to the StatefulSet `leaders`, and return its new partition.

    The partition is lowered past a group once its leader's name is in `updated_names`.
    """
    spec, replicas = leaders["spec"], desired_leaders["spec"]["replicas"]
    previous_partition = partition = spec["updateStrategy"].get("rollingUpdate", {}).get("partition", 0)
    is_outdated = _get_label(leaders, _REVISION_LABEL) != _get_label(desired_leaders, _REVISION_LABEL)
    if is_outdated:
        partition = replicas
    elif partition >= replicas or f"{leaders['metadata']['name']}-{partition}" in updated_names:
        partition = max(0, partition - 1)
    if is_outdated or (partition, replicas) != (previous_partition, spec["replicas"]):
        strategy = {"updateStrategy": {"rollingUpdate": {"partition": partition}}}
        metadata = {"labels": desired_leaders["metadata"]["labels"]}
        api.patch(leaders, {"metadata": metadata, "spec": desired_leaders["spec"] | strategy})
    return partition


def _has_restarted(pod):
    return any(container["restartCount"] for container in pod["status"].get("containerStatuses", []))


def _list_owned(owner, objects):
    uid = owner["metadata"]["uid"]
    return [
        obj
        for obj in objects
        if any(reference["uid"] == uid for reference in obj["metadata"].get("ownerReferences", []))
    ]


def _delete_in_foreground(api, objects):
    for obj in objects:
        if not _is_deleting(obj):
            api.delete(obj, propagation="Foreground", uid=obj["metadata"]["uid"])


def _merge_conditions(obj, values):
    """Return the conditions of `obj`, updated with `values`, which maps a condition type to a bool."""
    conditions = {condition["type"]: condition for condition in obj.get("status", {}).get("conditions", [])}
    for condition_type, value in values.items():
        if value != _has_condition(obj, condition_type):
            conditions[condition_type] = {
                "type": condition_type,
                "status": str(value),
                "reason": condition_type,
                "message": "",
                "lastTransitionTime": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            }
    return list(conditions.values())


def _has_condition(obj, condition_type):
    conditions = obj.get("status", {}).get("conditions", [])
    return any((item["type"], item["status"]) == (condition_type, "True") for item in conditions)


def _is_deleting(obj):
    return "deletionTimestamp" in obj["metadata"]


def _get_label(obj, key):
    return obj["metadata"]["labels"][key]
