"""Checks that muster can stop a workload as its `on-time-limit` asks, and without failing it otherwise."""

from collections.abc import Callable, Iterator

from webhook.admission.preview import expand_child, iter_job_templates, list_metadata, preview_group
from webhook.api import names
from webhook.api.groups import Group, find_top_workload, is_service
from webhook.api.kinds import JOB, POD, Kind
from webhook.api.meta import Json, MetadataValues, get_field
from webhook.api.pods import PodGroupingFields
from webhook.api.policy import Policy
from webhook.api.settings import TimeLimitAction
from webhook.api.workloads import DisruptionRisk, Workload, parse_templates, parse_workload

_POD_FAILURE_POLICY_WARNING = (
    "podFailurePolicy has a FailJob rule that matches an evicted pod (exit code 137 or 143, or "
    "DisruptionTarget), so muster never preempts this workload, and a suspension may fail it; add a first "
    "rule {action: Ignore, onPodConditions: [{type: DisruptionTarget}]}"
)


def find_action_error(kind: Kind, obj: Json, policy: Policy) -> str | None:
    """Return an error message if `obj` has `on-time-limit: fail` but cannot be made to fail."""
    if kind is POD or TimeLimitAction.FAIL not in _collect_actions(kind, obj):
        return None
    workload = _parse_top_workload(kind, obj)
    # A copy, such as a RayCluster's from its RayJob, applies to the parent.
    parent_kind = workload.owner and policy.find_kind(workload.owner)
    if workload.can_fail or (parent_kind and parent_kind.failure_patch):
        return None
    if kind.failure_patch:
        remedy = "set shutdownAfterJobFinishes: true and no clusterSelector, or remove the setting"
    elif _can_restart(workload):
        remedy = "use suspend or requeue"
    else:
        remedy = "remove the setting, and its pods are terminated at the limit"
    return f"{names.ON_TIME_LIMIT} is 'fail', but muster cannot make this {kind.kind} fail; {remedy}"


def iter_eviction_warnings(
    kind: Kind, obj: Json, policy: Policy, get_namespace_values: Callable[[], MetadataValues]
) -> Iterator[str]:
    """`get_namespace_values` is called only if a warning depends on whether the pods of `obj` queue."""

    def find_managed_group() -> Group | None:
        group = preview_group(kind, obj, get_namespace_values(), policy)
        return group if group and group.is_gateable else None

    for action in sorted(_collect_actions(kind, obj) & {TimeLimitAction.SUSPEND, TimeLimitAction.REQUEUE}):
        workload, prefix = _parse_top_workload(kind, obj), f"{names.ON_TIME_LIMIT} is {str(action)!r}, but"
        if kind is POD:
            if workload.owner is None:
                yield f"{prefix} a standalone pod cannot be restarted, so it fails at the limit; use a Job"
        elif not _can_restart(workload):
            yield f"{prefix} muster cannot suspend this {kind.kind}, so its pods are terminated at the limit"
        elif (
            not workload.suspendable and (group := find_managed_group()) and not _is_queued(group, kind, obj)
        ):
            yield (
                f"{prefix} the pods of this {kind.kind} do not queue, so they are replaced at once; "
                f"set {names.PREFIX}queue: 'true'"
            )
    if _can_fail_on_eviction(kind, obj) and (group := find_managed_group()) and _is_queued(group, kind, obj):
        yield _POD_FAILURE_POLICY_WARNING


def _collect_actions(kind: Kind, obj: Json) -> set[str]:
    """Return the values of `on-time-limit` on `obj` and its templates."""
    all_values = (meta.extract_values() for meta in list_metadata(kind, obj))
    return {values[names.ON_TIME_LIMIT] for values in all_values if names.ON_TIME_LIMIT in values}


def _parse_top_workload(kind: Kind, obj: Json) -> Workload:
    """Return the workload that is stopped at the limit: `obj`, or the Job of a CronJob."""
    chain = [parse_workload(*manifest) for manifest in expand_child(kind, obj)]
    # A CronJob without a jobTemplate is invalid, which the API server reports.
    return find_top_workload(chain) or parse_workload(JOB, {})


def _can_restart(workload: Workload) -> bool:
    """Return whether the pods of `workload` can be stopped and later re-created without failing it."""
    if workload.suspendable:
        return True
    return is_service(workload.template_grouping, workload)


def _is_queued(group: Group, kind: Kind, obj: Json) -> bool:
    """Return whether any pod of `obj` is gated: in a quorum of any stage, or by itself."""
    has_device = any(
        template.spec and template.spec.has_device()
        for manifest in expand_child(kind, obj)
        for template in parse_templates(*manifest)
    )
    is_gang = min(group.requested_quorum, group.size) > 1
    return is_gang or group.should_queue_individually(PodGroupingFields(has_device=has_device))


def _can_fail_on_eviction(kind: Kind, obj: Json) -> bool:
    jobs = [manifest.obj for manifest in expand_child(kind, obj) if manifest.kind is JOB]
    return any(
        get_field(job, "spec.podFailurePolicy")
        and parse_workload(JOB, job).disruption_risk is DisruptionRisk.ALWAYS
        for job in (*jobs, *iter_job_templates(kind, obj))
    )
