"""`muster review`: runs manifests and AdmissionReviews through the admission handlers."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import jsonpatch
import msgspec
from msgspec import Raw, Struct

from webhook.admission.lister import Lister
from webhook.admission.mutate import mutate_object, mutate_pod
from webhook.admission.preview import expand_child, preview_group
from webhook.admission.review import AdmissionRequest, parse_request
from webhook.admission.validate import NON_WORKLOAD_KINDS, validate_object
from webhook.api import names
from webhook.api.groups import Group
from webhook.api.kinds import POD, Kind
from webhook.api.meta import Json, ObjectMeta, get_field
from webhook.api.policy import Policy
from webhook.api.settings import SETTING_PARSERS
from webhook.api.workloads import find_missing_owner
from webhook.offline.manifests import report_errors_at

# These fields contain no pod counts.
_SKIPPED_FIELDS = frozenset(("metadata", "status", "containers", "initContainers", "volumes", "affinity"))
_LARGE_PROBE_COUNT = 1_000_003


class ReviewResult(Struct):
    """The outcome for one object. The field names are the keys of `muster review -o json`."""

    kind: str
    namespace: str
    name: str
    group: str | None = None
    size: int | None = None
    quorum: int | None = None
    patch: list[Json] = []
    allowed: bool = True
    message: str = ""
    warnings: list[str] = []


def review_object(location: str, obj: Json, lister: Lister, policy: Policy, now: float) -> ReviewResult:
    with report_errors_at(location):
        if kind := policy.kinds.get((obj["apiVersion"], obj["kind"])):
            _check_counts(kind, obj)
        body = obj if obj["kind"] == "AdmissionReview" else _build_create_review(obj)
        return _review_request(parse_request(msgspec.json.encode(body)), lister, policy, now)


def _build_create_review(obj: Json) -> Json:
    group, _, version = obj["apiVersion"].rpartition("/")
    request = {
        "uid": "offline",
        "kind": {"group": group, "version": version, "kind": obj["kind"]},
        "operation": "CREATE",
        "namespace": "" if obj["kind"] == "Namespace" else get_field(obj, "metadata.namespace") or "default",
        "object": obj,
    }
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}


def _review_request(request: AdmissionRequest, lister: Lister, policy: Policy, now: float) -> ReviewResult:
    obj = msgspec.json.decode(request.object) or msgspec.json.decode(request.old_object)
    name = get_field(obj, "metadata.name") or get_field(obj, "metadata.generateName", "")
    result = ReviewResult(kind=request.kind.kind, namespace=request.namespace, name=str(name))
    namespace, _ = lister.get_namespace_and_owners(request.namespace, None)
    if not (namespace.enabled or result.kind == "Namespace") or request.namespace in policy.exempt_namespaces:
        result.message = f"muster is not enabled in this namespace; it needs the label {names.ENABLED}=true"
        return _add_no_effect_warnings(result, obj)
    kind = policy.kinds.get((request.kind.api_version, request.kind.kind))
    if kind is None and result.kind not in NON_WORKLOAD_KINDS:
        result.message = f"muster has no rule for {request.kind.api_version} {result.kind}"
        return _add_no_effect_warnings(result, obj)
    if kind is POD and not policy.object_selector.matches_labels(get_field(obj, "metadata.labels", {})):
        result.message = "muster ignores this pod, because its labels do not match objectSelector"
        return result

    group: Group | None = None
    if kind is POD and request.operation == "CREATE" and not request.sub_resource:
        mutation, group = mutate_pod(request, lister, policy, now)
        result.warnings += _list_missing_owner_warnings(obj, request.namespace, lister, policy)
    else:
        mutation = mutate_object(request, lister, policy, now)
        if kind and isinstance(obj, dict):
            group = preview_group(kind, obj, namespace.metadata_values, policy)
    result.patch = mutation.patch
    if mutation.patch:
        request.object = Raw(msgspec.json.encode(jsonpatch.apply_patch(obj, mutation.patch, in_place=True)))

    validation = validate_object(request, lister, policy, now)
    result.allowed = validation.denial_message is None
    result.message = validation.denial_message or ""
    result.warnings += validation.warnings
    if group and result.allowed:
        # A derived name contains a hash of the owner's UID, which a manifest may not have yet.
        owner = group.owner
        is_name_final = owner is None or (owner.uid and (kind is POD or owner.kind == result.kind))
        result.group = group.name if is_name_final else group.name.rpartition("-")[0] + "-<hash>"
        result.size, result.quorum = group.size, group.quorum
        result.message = f"managed by {group.managed_by}" if group.managed_by else ""
    return result


def _add_no_effect_warnings(result: ReviewResult, obj: Json) -> ReviewResult:
    keys = {*get_field(obj, "metadata.labels", {}), *get_field(obj, "metadata.annotations", {})}
    result.warnings += [f"{key} has no effect here" for key in sorted(keys & SETTING_PARSERS.keys())]
    return result


def _list_missing_owner_warnings(pod: Json, namespace: str, lister: Lister, policy: Policy) -> list[str]:
    controller = msgspec.convert(pod["metadata"], ObjectMeta).find_controller()
    _, chain = lister.get_namespace_and_owners(namespace, controller)
    owner = find_missing_owner(controller, chain, policy)
    if owner is None:
        return []
    return [f"its owner, {owner.kind} {owner.name}, is not in these files, so its size and quorum may differ"]


def format_results(results: Sequence[ReviewResult]) -> Iterator[str]:
    for result in results:
        outcome = "allowed" if result.allowed else "denied"
        path = "/".join(filter(None, (result.namespace, result.name)))
        yield f"{result.kind} {path}: {outcome}" + (f": {result.message}" if result.message else "")
        if result.group:
            yield f"  group {result.group}, size {result.size}, quorum {result.quorum}"
        yield from (f"  patch {msgspec.json.encode(operation).decode()}" for operation in result.patch)
        yield from (f"  warning: {warning}" for warning in result.warnings)


def _check_counts(kind: Kind, obj: Json) -> None:
    """Raise ValueError if a pod count in `obj` is not a non-negative integer.

    The API server rejects such a value, so only a file can contain one. A field is a pod count if changing it
    changes the group's size or default quorum.
    """
    for path, parent, key in list(_iter_non_count_fields(obj, "")):
        value, sizes = parent[key], set()
        for probe in (0, _LARGE_PROBE_COUNT):
            parent[key] = probe
            sizes.add(_compute_size_and_quorum(kind, obj))
        parent[key] = value
        if len(sizes) > 1:
            hint = "; remove the quotes" if isinstance(value, str) and value.isdecimal() else ""
            value_text = json.dumps(value, default=str)[:40]
            raise ValueError(f"{path} is {value_text}, but must be a non-negative integer{hint}")


def _compute_size_and_quorum(kind: Kind, obj: Json) -> tuple[int, int] | None:
    owner_kind, pod_owner = expand_child(kind, obj)[0]
    counts = owner_kind.count_pods(pod_owner) if owner_kind.count_pods else kind.estimate_pods(obj)
    return (counts.size, counts.default_quorum) if counts else None


def _iter_non_count_fields(node: Any, path: str) -> Iterator[tuple[str, Json, str]]:
    """Yield (path, parent object, key) for each scalar under `node` that is not a non-negative integer."""
    if isinstance(node, list):
        for index, item in enumerate(node):
            yield from _iter_non_count_fields(item, f"{path}[{index}]")
    elif isinstance(node, dict):
        for key, value in node.items():
            child_path = f"{path}.{key}" if path else key
            if isinstance(value, dict | list):
                yield from () if key in _SKIPPED_FIELDS else _iter_non_count_fields(value, child_path)
            elif path and value is not None and not (type(value) is int and value >= 0):
                yield child_path, node, key
