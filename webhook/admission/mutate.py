"""The mutating webhook: adds created-at to pods and workloads, and the group labels and gate to pods."""

import logging

import msgspec
from msgspec import Raw, Struct

from webhook.admission.lister import Lister, LookupFailedError
from webhook.admission.review import (
    ALLOWED,
    AdmissionRequest,
    AdmissionResponse,
    MalformedReviewError,
    decode_json,
)
from webhook.api import names
from webhook.api.groups import Group, find_group, is_exempt
from webhook.api.meta import Json, ObjectMeta, ObjectReference
from webhook.api.pods import GroupingSpec, build_grouping_fields
from webhook.api.policy import Policy
from webhook.api.settings import find_value_error
from webhook.api.times import format_timestamp, parse_timestamp

log = logging.getLogger(__name__)

# The maximum time between two invocations of this webhook within one API request.
_REINVOCATION_WINDOW_SECONDS = 10
# Owner references become cache keys, and the API server validates them only after mutation.
_MAX_OWNER_REFERENCE_LENGTH = 4 * names.MAX_NAME_LENGTH
_CREATED_AT_MANAGED_FIELD = f'"f:{names.CREATED_AT}"'.encode()


class _Meta(ObjectMeta, rename="camel", gc=False):
    managed_fields: Raw = Raw(b"[]")


class _Workload(Struct, gc=False):
    metadata: _Meta


class _Pod(_Workload, gc=False):
    spec: GroupingSpec


_POD_DECODER = msgspec.json.Decoder(_Pod)
_WORKLOAD_DECODER = msgspec.json.Decoder(_Workload)


def mutate_object(request: AdmissionRequest, lister: Lister, policy: Policy, now: float) -> AdmissionResponse:
    if request.operation != "CREATE" or request.sub_resource or request.namespace in policy.exempt_namespaces:
        return ALLOWED
    if request.kind.kind == "Pod" and not request.kind.group:
        return mutate_pod(request, lister, policy, now)[0]
    kind = policy.kinds.get((request.kind.api_version, request.kind.kind))
    if kind is None or not kind.run_to_completion:
        return ALLOWED
    meta = decode_json(_WORKLOAD_DECODER, request.object, "the object").metadata
    if _find_previous_created_at(meta, now) or meta.extract_values().get(names.IGNORE) == "true":
        return ALLOWED
    return AdmissionResponse(_build_created_at_patch(meta, format_timestamp(now)))


def mutate_pod(
    request: AdmissionRequest, lister: Lister, policy: Policy, now: float
) -> tuple[AdmissionResponse, Group | None]:
    """Return the response to the pod creation `request`, and the pod's group if it has one."""
    wire = decode_json(_POD_DECODER, request.object, "the pod")
    meta = wire.metadata
    values = meta.extract_values()
    values.pop(names.CREATED_AT, None)
    pod = build_grouping_fields(meta, wire.spec, values, meta.find_controller())
    if is_exempt(pod) or (pod.owner is None and _has_invalid_group_label(meta)):
        return ALLOWED, None
    if pod.owner:
        _check_reference_length(pod.owner)
    try:
        namespace, chain = lister.get_namespace_and_owners(
            request.namespace or meta.namespace[: names.MAX_NAME_LENGTH], pod.owner
        )
    except LookupFailedError as error:
        log.warning("admitted a pod without its group", extra={"uid": request.uid, "cause": str(error)})
        created_at = _find_previous_created_at(meta, now) or format_timestamp(now)
        return AdmissionResponse(_build_created_at_patch(meta, created_at)), None
    if not namespace.enabled:
        return ALLOWED, None
    # A previous invocation would have added the group label as well as created-at.
    has_group_label = names.GROUP in (meta.labels or ())
    created_at = (has_group_label and _find_previous_created_at(meta, now)) or format_timestamp(now)
    group = find_group(
        pod, chain, namespace.metadata_values, policy, lambda: _derive_standalone_name(meta, created_at)
    )
    if group is None:
        return ALLOWED, None
    annotations = {names.CREATED_AT: created_at} | group.build_annotations()
    patch = _build_map_patch("/metadata/labels", meta.labels, group.build_labels())
    patch += _build_map_patch("/metadata/annotations", meta.annotations, annotations)
    patch += _build_gate_patch(wire.spec, should_gate=group.should_gate(pod))
    return AdmissionResponse(patch), group


def _check_reference_length(owner: ObjectReference) -> None:
    length = len(owner.api_version) + len(owner.kind) + len(owner.name) + len(owner.uid)
    if length > _MAX_OWNER_REFERENCE_LENGTH:
        raise MalformedReviewError(
            f"the pod's owner reference has {length} characters, above the limit of "
            f"{_MAX_OWNER_REFERENCE_LENGTH}"
        )


def _has_invalid_group_label(meta: ObjectMeta) -> bool:
    """Return whether a group label is invalid. Overwriting it would hide the error from validation."""
    labels = meta.labels or {}
    return any(
        key in labels and find_value_error(key, labels[key]) for key in (names.GROUP, names.GROUP_SIZE)
    )


def _derive_standalone_name(meta: ObjectMeta, created_at: str) -> str:
    # The pod has no UID yet, and no name if it uses generateName. `created_at` is stable across invocations.
    name = meta.name or meta.generate_name
    return names.derive_name(name, created_at + name)


def _find_previous_created_at(meta: _Meta, now: float) -> str | None:
    """Return the created-at value that a previous invocation for the same API request wrote, if any."""
    text = meta.annotations.get(names.CREATED_AT) if meta.annotations else None
    if not text:
        return None
    created_at = parse_timestamp(text)
    is_recent = 0 <= now - created_at + 1e-6 < _REINVOCATION_WINDOW_SECONDS
    if not is_recent or format_timestamp(created_at) != text:
        return None
    # managedFields lists the annotation only if the client submitted it.
    return None if _CREATED_AT_MANAGED_FIELD in bytes(meta.managed_fields) else text


def _build_created_at_patch(meta: ObjectMeta, created_at: str) -> list[Json]:
    return _build_map_patch("/metadata/annotations", meta.annotations, {names.CREATED_AT: created_at})


def _build_gate_patch(spec: GroupingSpec, *, should_gate: bool) -> list[Json]:
    gates = [gate.name for gate in spec.scheduling_gates or ()]
    if names.GATE in gates:
        # The API server rejects a gated pod with a nodeName, which a later webhook may have set.
        if spec.node_name:
            return [{"op": "remove", "path": f"/spec/schedulingGates/{gates.index(names.GATE)}"}]
    elif should_gate and not spec.node_name:
        gate = {"name": names.GATE}
        path, value = ("/spec/schedulingGates/-", gate) if gates else ("/spec/schedulingGates", [gate])
        return [{"op": "add", "path": path, "value": value}]
    return []


def _build_map_patch(path: str, current: dict[str, str] | None, desired: dict[str, str]) -> list[Json]:
    """Return the JSON Patch operations that merge `desired` into the map `current` at `path`."""
    if current is None:
        return [{"op": "add", "path": path, "value": desired}]
    return [
        {"op": "add", "path": f"{path}/{key.replace('~', '~0').replace('/', '~1')}", "value": value}
        for key, value in desired.items()
        if current.get(key) != value
    ]
