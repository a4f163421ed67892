"""Pod owners of any kind, reduced to the fields that muster uses, and owner chain resolution."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from math import inf

import msgspec
from msgspec import Struct

from webhook.api import names
from webhook.api.kinds import FAILED, JOB, POD, Kind
from webhook.api.meta import (
    CachedObject,
    Json,
    MetadataValues,
    ObjectMeta,
    ObjectReference,
    get_count,
    get_field,
    get_identity_fields,
    get_true_conditions,
    intern_metadata_values,
    iter_field_values,
)
from webhook.api.pod_counts import PodCounts
from webhook.api.pods import GroupingSpec, Pod, PodGroupingFields, build_grouping_fields
from webhook.api.policy import Policy
from webhook.api.requirements import PodRequirements, compute_template_requirements
from webhook.api.times import MAX_DURATION_SECONDS, parse_timestamp, resolve_creation_time

# Exceeds any real owner chain, and bounds the traversal of cyclic owner references.
MAX_OWNER_CHAIN_LENGTH = 8
# Of a container that is stopped by SIGKILL or SIGTERM.
_TERMINATION_EXIT_CODES = (137, 143)


class DisruptionRisk(Enum):
    """Whether a Job's `podFailurePolicy` can fail the Job when one of its pods is terminated."""

    NONE = auto()
    # Unless the pod has the DisruptionTarget condition, which an earlier rule ignores.
    WITHOUT_CONDITION = auto()
    ALWAYS = auto()


class Workload(CachedObject, kw_only=True, gc=False):
    kind: Kind
    metadata_values: MetadataValues = {}
    owner: ObjectReference | None = None
    created_at: float = 0
    deleting: bool = False
    pod_counts: PodCounts | None = None
    # These three describe a pod created from the first template.
    template_grouping: PodGroupingFields = PodGroupingFields()
    template_requirements: PodRequirements | None = None
    template_priority_class: str = ""
    # Merged from all templates.
    template_metadata_values: MetadataValues = {}
    suspendable: bool = False
    suspended: bool = False
    terminates_pods: bool = True
    terminal_phase: str | None = None
    finished_at: float = 0
    failure_message: str = ""
    revision: str = ""
    is_serving: bool = False
    # `spec.replicas`, which a Deployment's newest ReplicaSet scales up to.
    replicas: int = 0
    # Members that are not re-created, because no completions remain for them.
    completed_count: int = 0
    has_successes: bool = False
    # A Job's `spec.completions`, or 0.
    completions: int = 0
    # `status.startTime`. Resuming a Job resets it.
    started_at: float = 0
    # The time at which the workload's controller terminates it.
    deadline: float = inf
    disruption_risk: DisruptionRisk = DisruptionRisk.NONE

    @property
    def can_fail(self) -> bool:
        """Whether muster can make it end as Failed, and so stop its pods."""
        return self.kind.failure_patch is not None and self.terminates_pods

    @property
    def reference(self) -> ObjectReference:
        return ObjectReference(self.kind.api_version, self.kind.kind, self.name, self.uid)

    @property
    def has_restarted(self) -> bool:
        """Whether its controller has restarted all its pods as a new revision, as JobSet does."""
        return self.kind.run_to_completion and self.revision not in ("", "0")

    @property
    def suspended_for(self) -> str | None:
        """The name of the gang for which muster suspended this workload."""
        return self.metadata_values.get(names.SUSPENDED_FOR) if self.kind.suspend_path else None


class PodTemplate(Struct):
    metadata: ObjectMeta | None = None
    spec: GroupingSpec | None = None


def parse_templates(kind: Kind, obj: Json) -> list[PodTemplate]:
    return [
        msgspec.convert(template, PodTemplate)
        for path in kind.template_paths
        for template in iter_field_values(obj, path)
    ]


def parse_workload(kind: Kind, obj: Json) -> Workload:
    meta = msgspec.convert(obj.get("metadata") or {}, ObjectMeta)
    values = meta.extract_values()
    created_at, _ = resolve_creation_time(values.pop(names.CREATED_AT, None), meta.creation_timestamp)
    pod_counts = kind.count_pods(obj) if kind.count_pods else None
    workload = Workload(
        **get_identity_fields(meta),
        kind=kind,
        metadata_values=intern_metadata_values(values),
        owner=meta.find_controller(),
        created_at=created_at,
        deleting=meta.deletion_timestamp is not None,
        pod_counts=pod_counts,
        suspendable=kind.suspend_path is not None and kind.can_suspend(obj),
        suspended=kind.suspend_path is not None and get_field(obj, kind.suspend_path) is True,
        terminates_pods=kind.terminates_pods(obj),
        terminal_phase=kind.find_terminal_phase(obj) if kind.run_to_completion else None,
        is_serving=kind.is_serving(obj),
        revision=kind.get_revision(obj),
        replicas=get_count(obj, "spec.replicas", 1),
        started_at=parse_timestamp(get_field(obj, "status.startTime")),
        completions=get_count(obj, "spec.completions", 0) if kind is JOB else 0,
        disruption_risk=_find_disruption_risk(obj) if kind is JOB else DisruptionRisk.NONE,
    )
    if (
        kind.deadline_path
        and workload.started_at
        and (deadline_seconds := get_count(obj, kind.deadline_path, 0))
    ):
        workload.deadline = workload.started_at + min(deadline_seconds, MAX_DURATION_SECONDS)
    if workload.terminal_phase:
        _add_outcome(workload, obj)
    if pod_counts and kind.count_remaining_pods:
        workload.completed_count = pod_counts.size - kind.count_remaining_pods(obj)
        workload.has_successes = get_count(obj, "status.succeeded", 0) > 0
    # A custom resource without a schema can contain an invalid template. Its pod counts are still valid.
    with suppress(ValueError):
        _add_template_fields(workload, obj)
    return workload


def _find_disruption_risk(job: Json) -> DisruptionRisk:
    """The Job controller applies a FailJob rule even to a pod that it deleted or no longer tracks."""
    risk = DisruptionRisk.ALWAYS
    for rule in iter_field_values(job, "spec.podFailurePolicy.rules.*"):
        matches_disruption = any(
            (get_field(pattern, "type"), get_field(pattern, "status", "True")) == ("DisruptionTarget", "True")
            for pattern in iter_field_values(rule, "onPodConditions.*")
        )
        is_listed = [
            code in iter_field_values(rule, "onExitCodes.values.*") for code in _TERMINATION_EXIT_CODES
        ]
        is_negated = get_field(rule, "onExitCodes.operator") == "NotIn"
        matches_signal = not all(is_listed) if is_negated else any(is_listed)
        matches_every_signal = not any(is_listed) if is_negated else all(is_listed)
        if get_field(rule, "action") == "FailJob":
            if matches_disruption or matches_signal:
                return risk
        elif matches_disruption:
            risk = DisruptionRisk.WITHOUT_CONDITION
        elif matches_every_signal and not get_field(rule, "onExitCodes.containerName"):
            break
    return DisruptionRisk.NONE


def _add_outcome(workload: Workload, obj: Json) -> None:
    conditions = get_true_conditions(obj)
    times = [get_field(condition, "lastTransitionTime") for condition in conditions.values()]
    workload.finished_at = max(map(parse_timestamp, times), default=0)
    if workload.terminal_phase == FAILED:
        failed = conditions.get("Failed") or get_field(obj, "status")
        texts = (get_field(failed, path) for path in ("reason", "message", "applicationState.errorMessage"))
        workload.failure_message = ": ".join(str(text)[:300] for text in texts if text)


def _add_template_fields(workload: Workload, obj: Json) -> None:
    templates = parse_templates(workload.kind, obj)
    template_values = [
        intern_metadata_values((template.metadata or ObjectMeta()).extract_values()) for template in templates
    ]
    workload.template_metadata_values = intern_metadata_values({**values for values in template_values})
    if not templates:
        workload.template_grouping = PodGroupingFields(owner=workload.reference)
        return
    workload.template_grouping = build_grouping_fields(
        ObjectMeta(), templates[0].spec or GroupingSpec(), template_values[0], workload.reference
    )
    spec: Json = next((*iter_field_values(obj, f"{path}.spec") for path in workload.kind.template_paths), {})
    workload.template_priority_class = str(get_field(spec, "priorityClassName", ""))
    workload.template_requirements = compute_template_requirements({"spec": spec})


def convert_pod_to_workload(pod: Pod) -> Workload:
    """Return `pod` as an element of an owner chain."""
    return Workload(
        namespace=pod.namespace,
        name=pod.name,
        uid=pod.uid,
        kind=POD,
        metadata_values=pod.grouping.metadata_values,
        owner=pod.grouping.owner,
        deleting=pod.deleting,
    )


def build_placeholder_owners(workload: Workload) -> list[Workload]:
    """Return placeholders for the owners that would be created between `workload` and its pods."""
    return [
        Workload(kind=replace(workload.kind, kind=name, owner_paths=()))
        for name in workload.kind.owner_paths[0]
    ]


def resolve_owner_chain(
    reference: ObjectReference | None,
    policy: Policy,
    find_owner: Callable[[Kind, ObjectReference], Workload | None],
) -> list[Workload]:
    """Follow controller references from `reference`, and return the owners, nearest first.

    The chain ends at a kind that is not in `policy`, or where `find_owner` returns None.
    """
    chain: list[Workload] = []
    while reference and len(chain) < MAX_OWNER_CHAIN_LENGTH:
        kind = policy.find_kind(reference)
        owner = find_owner(kind, reference) if kind else None
        if owner is None:
            break
        chain.append(owner)
        reference = owner.owner
    return chain


def find_missing_owner(
    reference: ObjectReference | None, chain: Sequence[Workload], policy: Policy
) -> ObjectReference | None:
    """Return the unresolved reference at the end of `chain`, if `policy` supports its kind."""
    next_reference = chain[-1].owner if chain else reference
    return next_reference if next_reference and policy.find_kind(next_reference) else None
