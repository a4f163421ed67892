"""Pods: the fields that determine a pod's group, and the additional fields that the controller caches."""

from enum import Enum, auto
from functools import lru_cache, partial
from math import inf
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from webhook.api import names
from webhook.api.gang import Backfill
from webhook.api.meta import CachedObject, MetadataValues, ObjectMeta, ObjectReference, intern_value
from webhook.api.pod_spec import Quantities, Resources
from webhook.api.quantity import parse_quantity
from webhook.api.requirements import (
    DEFAULT_SCHEDULER,
    PodRequirements,
    compute_requirements,
    decode_scheduling_spec,
    is_device,
)
from webhook.api.selectors import LabelSelector
from webhook.api.times import parse_timestamp, resolve_creation_time
from webhook.api.topology import compute_rank


class SchedulingGate(Struct, gc=False):
    name: str = ""


class _Claim(Struct, rename="camel", gc=False):
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class _Limits(Struct, gc=False):
    limits: dict[str, Any] | None = None


class _Container(Struct, gc=False):
    resources: _Limits | None = None


class GroupingSpec(Struct, rename="camel", gc=False):
    containers: list[_Container] | None = None
    init_containers: list[_Container] | None = None
    resource_claims: list[_Claim] | None = None
    restart_policy: str | None = None
    node_name: str | None = None
    scheduler_name: str | None = None
    scheduling_gates: list[SchedulingGate] | None = None
    scheduling_group: Any = None

    def has_device(self) -> bool:
        for container in (*(self.containers or ()), *(self.init_containers or ())):
            # The API server rejects an extended resource without a limit, so limits are sufficient.
            for name, amount in ((container.resources and container.resources.limits) or {}).items():
                if is_device(name) and amount not in (0, "0"):
                    return True
        return bool(self.resource_claims)


class PodGroupingFields(Struct, frozen=True, kw_only=True, gc=False):
    """The fields that determine a pod's group, from a stored pod, an admission request or a template."""

    # Set only for a StatefulSet's pod, because no other pod's name affects its group.
    name: str = ""
    metadata_values: MetadataValues = {}
    owner: ObjectReference | None = None
    scheduler_name: str = DEFAULT_SCHEDULER
    gates: tuple[str, ...] = ()
    in_native_group: bool = False
    has_device: bool = False
    restarts_always: bool = True


def build_grouping_fields(
    meta: ObjectMeta, spec: GroupingSpec, metadata_values: MetadataValues, owner: ObjectReference | None
) -> PodGroupingFields:
    return PodGroupingFields(
        name=(meta.name or meta.generate_name) if owner and owner.kind == "StatefulSet" else "",
        metadata_values=metadata_values,
        owner=owner,
        scheduler_name=spec.scheduler_name or DEFAULT_SCHEDULER,
        gates=tuple([gate.name for gate in spec.scheduling_gates or ()]),
        in_native_group=bool(spec.scheduling_group),
        has_device=spec.has_device(),
        restarts_always=spec.restart_policy not in ("Never", "OnFailure"),
    )


class DependencyProblem(Enum):
    NOT_FOUND = auto()
    TERMINATING = auto()
    UNBOUND = auto()
    LOST = auto()
    IN_USE = auto()


class UnreadyDependency(NamedTuple):
    """An object because of which kube-scheduler would reject a pod on every node, whatever is free."""

    kind: str
    name: str
    problem: DependencyProblem


class Pod(CachedObject, kw_only=True, gc=False):
    grouping: PodGroupingFields
    requirements: PodRequirements
    created_at: float
    has_created_at_annotation: bool = True
    # The label values alone; `grouping.metadata_values` merges labels with annotations.
    group_label: str | None = None
    size_label: str | None = None
    node: str = ""
    phase: str = "Pending"
    ready: bool = False
    # All its containers are running or, while it initializes, an init container is or has just succeeded.
    are_containers_running: bool = False
    has_job_finalizer: bool = False
    # muster has removed the Job's finalizer in order to evict it.
    is_evicting: bool = False
    backfill: Backfill | None = None
    nominated_node: str = ""
    # The message of the PodScheduled condition, if the scheduler found the pod unschedulable.
    unschedulable_message: str = ""
    bound_at: float = 0
    # `deletionTimestamp`, which is the end of the grace period, or 0.
    deleted_at: float = 0
    active_deadline_seconds: float = inf
    priority_class: str = ""
    # The ResourceClaimTemplate name of each resource claim, or "" for a directly referenced claim.
    claim_templates: tuple[str, ...] = ()
    # The names of the PersistentVolumeClaims that it references directly.
    volume_claims: tuple[str, ...] = ()
    # Set only while the pod is unbound: the names of its generic ephemeral volumes and of the ResourceClaims
    # that it references directly, and its order within its role.
    ephemeral_volumes: tuple[str, ...] = ()
    resource_claims: tuple[str, ...] = ()
    rank: int = 0
    # Set by the store while the pod is unbound. The fingerprint changes when a claim of the pod does.
    unready_dependency: UnreadyDependency | None = None
    claims_fingerprint: str = ""

    @property
    def gated(self) -> bool:
        return names.GATE in self.grouping.gates

    @property
    def deleting(self) -> bool:
        return self.deleted_at > 0

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")


class _Present(Struct, gc=False):
    """An object whose fields are not needed."""


class _VolumeClaim(Struct, rename="camel", gc=False):
    claim_name: str = ""


class _Volume(Struct, rename="camel", gc=False):
    name: str = ""
    persistent_volume_claim: _VolumeClaim | None = None
    ephemeral: _Present | None = None


class _Spec(GroupingSpec, rename="camel", gc=False):
    volumes: list[_Volume] | None = None
    active_deadline_seconds: int | None = None
    priority_class_name: str = ""


class _Condition(Struct, rename="camel", gc=False):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None


class _Waiting(Struct, gc=False):
    reason: str = ""


class _Terminated(Struct, rename="camel", gc=False):
    exit_code: int = 0


class _ContainerState(Struct, gc=False):
    running: _Present | None = None
    waiting: _Waiting | None = None
    terminated: _Terminated | None = None


class _ContainerStatus(Struct, rename="camel", gc=False):
    name: str = ""
    state: _ContainerState | None = None
    resources: Resources | None = None
    allocated_resources: Quantities | None = None


class _Status(Struct, rename="camel", gc=False):
    nominated_node_name: str = ""
    phase: str = "Pending"
    conditions: list[_Condition] = []
    container_statuses: list[_ContainerStatus] = []
    init_container_statuses: list[_ContainerStatus] = []


class _WirePod(Struct, gc=False):
    metadata: ObjectMeta
    spec: Raw
    status: _Status = msgspec.field(default_factory=_Status)


_NO_CONDITION = _Condition()
_MAX_MESSAGE_LENGTH = 400
_decode_pod = msgspec.json.Decoder(_WirePod).decode
_decode_spec = msgspec.json.Decoder(_Spec).decode


def parse_pod(raw: bytes | Raw, object_selector: LabelSelector) -> Pod:
    """Parse the pod JSON `raw`. A pod that does not match `object_selector` is treated as ignored."""
    wire = _decode_pod(raw)
    meta, spec, labels = wire.metadata, _decode_spec(wire.spec), wire.metadata.labels or {}
    values = meta.extract_values()
    created_at, has_annotation = resolve_creation_time(
        values.pop(names.CREATED_AT, None), meta.creation_timestamp
    )
    backfill, is_evicting = values.pop(names.BACKFILL, None), values.pop(names.EVICTING, None) is not None
    if not object_selector.matches_labels(labels):
        values[names.IGNORE] = "true"
    conditions = {condition.type: condition for condition in wire.status.conditions}
    scheduled = conditions.get("PodScheduled", _NO_CONDITION)
    unschedulable_message = ""
    if not spec.node_name and scheduled.status == "False" and scheduled.reason != "SchedulingGated":
        unschedulable_message = intern_value(scheduled.message[:_MAX_MESSAGE_LENGTH] or "Unschedulable")
    is_resize_infeasible = conditions.get("PodResizePending", _NO_CONDITION).reason == "Infeasible"
    grouping = build_grouping_fields(meta, spec, frozendict(values), meta.find_controller())
    shared_grouping, group_label, size_label = _intern_sibling_fields(
        replace(grouping, name=""), labels.get(names.GROUP), labels.get(names.GROUP_SIZE)
    )
    return Pod(
        namespace=intern_value(meta.namespace),
        name=meta.name,
        uid=meta.uid,
        version=meta.parse_version(),
        grouping=replace(shared_grouping, name=grouping.name) if grouping.name else shared_grouping,
        requirements=_parse_requirements(wire, is_resize_infeasible),
        created_at=created_at,
        has_created_at_annotation=has_annotation,
        group_label=group_label,
        size_label=size_label,
        node=intern_value(spec.node_name or ""),
        phase=intern_value(wire.status.phase),
        ready=conditions.get("Ready", _NO_CONDITION).status == "True",
        are_containers_running=_are_containers_running(wire.status),
        has_job_finalizer=names.JOB_FINALIZER in (meta.finalizers or ()),
        is_evicting=is_evicting,
        backfill=_parse_backfill(backfill) if backfill else None,
        nominated_node="" if spec.node_name else intern_value(wire.status.nominated_node_name),
        unschedulable_message=unschedulable_message,
        bound_at=max(created_at, parse_timestamp(scheduled.last_transition_time)) if spec.node_name else 0,
        deleted_at=parse_timestamp(meta.deletion_timestamp),
        active_deadline_seconds=spec.active_deadline_seconds or inf,
        priority_class=intern_value(spec.priority_class_name),
        claim_templates=tuple([claim.resource_claim_template_name for claim in spec.resource_claims or ()]),
        volume_claims=_list_volume_claims(spec),
        ephemeral_volumes=() if spec.node_name else _list_ephemeral_volumes(spec),
        resource_claims=() if spec.node_name else _list_resource_claims(spec),
        rank=0 if spec.node_name else compute_rank(labels),
    )


def _are_containers_running(status: _Status) -> bool:
    states = [container.state or _ContainerState() for container in status.container_statuses]
    if status.phase != "Pending":
        return status.phase == "Running" and all(state.running for state in states)
    init_states = [container.state or _ContainerState() for container in status.init_container_statuses]
    has_error = any(
        (state.waiting and state.waiting.reason not in ("", "PodInitializing", "ContainerCreating"))
        or (state.terminated and state.terminated.exit_code)
        for state in (*init_states, *states)
    )
    return not has_error and any(state.running or state.terminated for state in init_states)


def _parse_backfill(text: str) -> Backfill | None:
    try:
        return msgspec.json.decode(text, type=Backfill)
    except ValueError:
        return None


def _list_volume_claims(spec: _Spec) -> tuple[str, ...]:
    claims = (volume.persistent_volume_claim for volume in spec.volumes or ())
    return _intern_names([claim.claim_name for claim in claims if claim])


def _list_ephemeral_volumes(spec: _Spec) -> tuple[str, ...]:
    return _intern_names([volume.name for volume in spec.volumes or () if volume.ephemeral])


def _list_resource_claims(spec: _Spec) -> tuple[str, ...]:
    return _intern_names(
        [name for claim in spec.resource_claims or () if (name := claim.resource_claim_name)]
    )


def _intern_names(object_names: list[str]) -> tuple[str, ...]:
    return intern_value(tuple(object_names)) if object_names else ()


def _parse_requirements(wire: _WirePod, is_resize_infeasible: bool) -> PodRequirements:
    spec, status = decode_scheduling_spec(wire.spec), wire.status
    status_by_name = {
        container_status.name: container_status
        for container_status in (*status.container_statuses, *status.init_container_statuses)
        if container_status.resources
    }
    for container in spec.iter_long_running_containers() if status_by_name else ():
        if container_status := status_by_name.get(container.name):
            container.resources = _compute_resize_resources(
                container.resources or Resources(), container_status, is_resize_infeasible
            )
    return compute_requirements(spec, wire.metadata.namespace, wire.metadata.labels)


def _compute_resize_resources(desired: Resources, status: _ContainerStatus, is_infeasible: bool) -> Resources:
    """Return a container's requests during an in-place resize, as kube-scheduler computes them.

    Each is the maximum of the actuated, allocated and `desired` requests. An infeasible resize is ignored.
    """
    sources = [
        status.resources and status.resources.requests,
        status.allocated_resources,
        not is_infeasible and desired.requests,
    ]
    if all(source == desired.requests for source in sources):
        return desired
    requests: Quantities = {}
    for name, text in (*source.items() for source in sources if source):
        requests[name] = max(text, requests.get(name, 0), key=partial(parse_quantity, name))
    return Resources(requests, desired.limits)


@lru_cache(maxsize=1024)
def _intern_sibling_fields(
    grouping: PodGroupingFields, group_label: str | None, size_label: str | None
) -> tuple[PodGroupingFields, str | None, str | None]:
    """Return the cached copies of the arguments, so that the pods of one owner share them."""
    return grouping, group_label, size_label
