"""The validating webhook: settings on workloads, pods and namespaces, and ProvisioningRequests."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache
from itertools import islice

import msgspec

from webhook.admission.evictions import find_action_error, iter_eviction_warnings
from webhook.admission.lister import Lister, LookupFailedError
from webhook.admission.preview import expand_child, list_metadata, preview_group
from webhook.admission.review import (
    ALLOWED,
    AdmissionRequest,
    AdmissionResponse,
    MalformedReviewError,
    decode_json,
)
from webhook.api import names, settings
from webhook.api.groups import Group, find_group, is_restored
from webhook.api.kinds import POD, STATEFUL_SET, Kind
from webhook.api.meta import Json, MetadataValues, ObjectMeta, get_field, iter_field_values
from webhook.api.pods import PodGroupingFields
from webhook.api.policy import Policy
from webhook.api.schedulers import FLUENCE_SIZE_LABEL, normalize_group_keys
from webhook.api.times import format_duration, parse_duration

# The CRD's maxItems. The API server itself rejects a request with more pod sets.
_MAX_POD_SETS = 32
# The API server truncates warnings at 4,096 characters in total.
_MAX_WARNINGS = 16
# Fuzzy matching is slow, and an object can have thousands of keys.
_MAX_EXAMINED_KEYS = 64
# The kinds that are validated in addition to workloads and pods.
NON_WORKLOAD_KINDS = frozenset(("Namespace", "ProvisioningRequest"))
_JSON_DECODER = msgspec.json.Decoder(Json)
_NAMESPACE = Kind("v1", "Namespace", "namespaces")
_KNOWN_NAMES = [key.removeprefix(names.PREFIX) for key in settings.KNOWN_KEYS]
# Higher than the similarity of unrelated names, such as "priority" and "provisioning-timeout".
_MIN_SIMILARITY = 0.7
# Matches "muster" with one letter changed, dropped or added, or two swapped, but not "cluster".
_TYPO_PATTERN = r"\w?uster|m\w?ster|mu\w{0,2}ter|mus\w{0,2}er|must\w{0,2}r|muste\w{0,2}|umster|msuter|mustre"
_SIMILAR_PREFIX = re.compile(rf"(?:{_TYPO_PATTERN})(?:[._-]dev)?[./_-]", re.IGNORECASE)
_OTHER_TLD_PREFIX = re.compile(r"muster(\.[a-z]+)?/", re.IGNORECASE)


def validate_object(
    request: AdmissionRequest, lister: Lister, policy: Policy, _now: float
) -> AdmissionResponse:
    if request.operation not in ("CREATE", "UPDATE") or request.sub_resource:
        return ALLOWED
    if request.namespace in policy.exempt_namespaces:
        return ALLOWED
    api_version, kind_name = request.kind.api_version, request.kind.kind
    if (request.kind.group, kind_name) == ("autoscaling.x-k8s.io", "ProvisioningRequest"):
        return _check_templates(request, lister) if request.operation == "CREATE" else ALLOWED
    kind = (
        _NAMESPACE
        if (api_version, kind_name) == ("v1", "Namespace")
        else policy.kinds.get((api_version, kind_name))
    )
    try:
        return _check_settings(request, kind, lister, policy) if kind else ALLOWED
    except msgspec.ValidationError as error:
        raise MalformedReviewError(f"the {kind_name} is not valid: {str(error)[:200]}") from None


def _check_templates(request: AdmissionRequest, lister: Lister) -> AdmissionResponse:
    obj = decode_json(_JSON_DECODER, request.object, "the ProvisioningRequest")
    template_names = dict.fromkeys(
        map(str, islice(iter_field_values(obj, "spec.podSets.*.podTemplateRef.name"), _MAX_POD_SETS))
    )
    missing = lister.list_missing_templates(request.namespace, list(template_names))
    if not missing:
        return ALLOWED
    noun, pronoun = ("PodTemplate", "it") if len(missing) == 1 else ("PodTemplates", "them")
    quoted_names = ", ".join(f'"{name[: names.MAX_NAME_LENGTH]}"' for name in missing)
    message = f'{noun} {quoted_names} not found in namespace "{request.namespace}": create {pronoun} first'
    # GitOps tools dry-run the templates and the request together, so the templates cannot exist yet.
    return (
        AdmissionResponse(warnings=[message])
        if request.dry_run
        else AdmissionResponse(denial_message=message)
    )


def _check_settings(
    request: AdmissionRequest, kind: Kind, lister: Lister, policy: Policy
) -> AdmissionResponse:
    """Validate only what `request` changes, so that an existing error does not block unrelated updates."""
    obj = decode_json(_JSON_DECODER, request.object, "the object")
    all_metadata = list_metadata(kind, obj)
    meta = all_metadata[0]
    if meta.extract_values().get(names.IGNORE) == "true":
        return ALLOWED
    is_update = request.operation == "UPDATE"
    old_obj = decode_json(_JSON_DECODER, request.old_object, "the old object") if is_update else {}
    new_items = _collect_items(all_metadata) - _collect_items(list_metadata(kind, old_obj))
    has_grown = _compute_size(kind, obj) > max(settings.MAX_GANG_SIZE, _compute_size(kind, old_obj))
    has_new_deadline = _find_deadline(kind, obj) not in (None, _find_deadline(kind, old_obj))
    eviction_errors, eviction_warnings = _check_evictions(request, kind, obj, old_obj, lister, policy)
    if not (new_items or has_grown or has_new_deadline or eviction_errors or eviction_warnings):
        return ALLOWED

    errors = sorted(filter(None, (_find_value_error(kind, key, text) for key, text in new_items)))
    group = None if errors or kind is _NAMESPACE else _find_object_group(kind, obj, meta, policy)
    quorum_keys = (names.MIN_MEMBERS, names.GROUP_SIZE, FLUENCE_SIZE_LABEL)
    if group and (has_grown or any(key in quorum_keys for key, _ in new_items)):
        errors += _list_quorum_errors(group)
    errors += eviction_errors

    examined_items = sorted(new_items)[:_MAX_EXAMINED_KEYS]
    warnings = list(islice(_iter_warnings(examined_items, all_metadata, kind, group, policy), _MAX_WARNINGS))
    warnings += eviction_warnings
    if has_new_deadline and group and _should_gate_template(group):
        warnings.append(
            f"activeDeadlineSeconds includes the time that this workload is queued; {names.TIME_LIMIT} "
            "does not"
        )

    # Errors in copied metadata are only warnings. A controller, or a backup tool that restores a pod without
    # its owner, cannot correct them, and a rollout's ReplicaSet is smaller than the quorum by design.
    is_copy = meta.find_controller() or (
        kind is POD and is_restored(PodGroupingFields(metadata_values=meta.extract_values()))
    )
    if is_copy or not errors:
        return AdmissionResponse(warnings=warnings + errors)
    return AdmissionResponse(denial_message="; ".join(errors), warnings=warnings)


def _check_evictions(
    request: AdmissionRequest, kind: Kind, obj: Json, old_obj: Json, lister: Lister, policy: Policy
) -> tuple[list[str], list[str]]:
    """Return the errors and warnings about stopping `obj` that do not apply to `old_obj` too."""
    if kind is _NAMESPACE:
        return [], []

    @cache
    def get_namespace_values() -> MetadataValues:
        try:
            return lister.get_namespace_and_owners(request.namespace, None)[0].metadata_values
        except LookupFailedError:
            # Only warnings depend on the namespace, and they must not fail the request.
            return {}

    error = find_action_error(kind, obj, policy)
    warnings = list(iter_eviction_warnings(kind, obj, policy, get_namespace_values))
    if old_obj and warnings:
        old_warnings = set(iter_eviction_warnings(kind, old_obj, policy, get_namespace_values))
        warnings = [warning for warning in warnings if warning not in old_warnings]
    return [error] if error and not find_action_error(kind, old_obj, policy) else [], warnings


def _should_gate_template(group: Group) -> bool:
    return group.sizing_owner is not None and group.should_gate(group.sizing_owner.template_grouping)


def _collect_items(all_metadata: list[ObjectMeta]) -> set[tuple[str, str]]:
    """Return the labels and annotations in `all_metadata` whose keys are or resemble muster's."""
    return {
        (key, text)
        for meta in all_metadata
        for source in (meta.labels, meta.annotations)
        for key, text in (source or {}).items()
        if _SIMILAR_PREFIX.match(key) or key == FLUENCE_SIZE_LABEL
    }


def _compute_size(kind: Kind, obj: Json) -> int:
    owner_kind, pod_owner = expand_child(kind, obj)[0]
    return owner_kind.count_pods(pod_owner).size if pod_owner and owner_kind.count_pods else 0


def _find_deadline(kind: Kind, obj: Json) -> object:
    for manifest in expand_child(kind, obj):
        if manifest.kind.deadline_path:
            return get_field(manifest.obj, manifest.kind.deadline_path)
    return None


def _find_value_error(kind: Kind, key: str, text: str) -> str | None:
    if key == names.ENABLED and kind is _NAMESPACE:
        # Any value but "true" disables muster there, so the API server would not call this webhook.
        return None
    if key == FLUENCE_SIZE_LABEL:
        # Fluence's webhook itself writes 0 for a workload without replicas.
        error_message = text != "0" and settings.find_value_error(names.GROUP_SIZE, text)
        return error_message.replace(names.GROUP_SIZE, key, 1) if error_message else None
    return settings.find_value_error(key, text) if key in settings.VALIDATED_KEY_PARSERS else None


def _find_object_group(kind: Kind, obj: Json, meta: ObjectMeta, policy: Policy) -> Group | None:
    if kind is not POD:
        return preview_group(kind, obj, {}, policy)
    if meta.find_controller():
        return None
    return find_group(PodGroupingFields(metadata_values=meta.extract_values()), (), {}, policy, lambda: "")


def _list_quorum_errors(group: Group) -> list[str]:
    min_members = group.settings.min_members
    if group.sizing_owner and group.sizing_owner.kind.count_pods is None:
        return []
    if group.size > settings.MAX_GANG_SIZE and group.quorum > 1 and group.is_gateable:
        return [f"the gang's size is {group.size}, above the limit of {settings.MAX_GANG_SIZE}"]
    if min_members and min_members != settings.ALL_MEMBERS and 0 < group.size < min_members:
        return [f"{names.MIN_MEMBERS} is {min_members}, above the group's size of {group.size}"]
    return []


def _iter_warnings(
    new_items: list[tuple[str, str]],
    all_metadata: list[ObjectMeta],
    kind: Kind,
    group: Group | None,
    policy: Policy,
) -> Iterator[str]:
    for key, text in new_items:
        if warning := _find_misspelling_warning(key):
            yield warning
        elif key == names.ENABLED and kind is _NAMESPACE:
            yield from _iter_enabled_warnings(text, all_metadata[0])
        elif key in (names.GROUP, names.GROUP_SIZE) and kind is _NAMESPACE:
            yield f"{key} has no effect on a namespace"
        elif key == names.GROUP_SIZE and group and not group.sizing_owner and text != str(group.size):
            yield f"{key} has no effect without {names.GROUP}"
        elif key == names.MIN_MEMBERS and group and _is_quorum_capped(group):
            yield f"{key} is capped at {group.quorum}: {_explain_quorum_cap(group)}"
        elif _is_above_maximum(key, text, policy):
            maximum = format_duration(policy.max_schedule_timeout)
            yield f"{key} is capped at this cluster's maximum of {maximum}"
    for meta in all_metadata:
        for key, text in normalize_group_keys(meta.labels or {}, None).items():
            if key in settings.SETTING_PARSERS and (meta.annotations or {}).get(key, text) != text:
                yield f"{key} differs between the label and the annotation; the annotation is used"


def _iter_enabled_warnings(text: str, namespace: ObjectMeta) -> Iterator[str]:
    if text not in ("true", "false"):
        yield f"{names.ENABLED} is {text[:80]!r}, but must be exactly 'true' to enable muster"
    elif text == "true" and names.ENABLED not in (namespace.labels or {}):
        yield f"{names.ENABLED} has no effect as an annotation; make it a label"


def _is_quorum_capped(group: Group) -> bool:
    min_members = group.settings.min_members or 1
    if group.sizing_owner and group.sizing_owner.kind.never_gang_scheduled:
        return min_members > 1
    if min_members != settings.ALL_MEMBERS:
        return group.quorum < min_members <= group.size
    # `all` means every pod that can start at once, so warn only if that is one pod and no later stage exists.
    return group.quorum == 1 < group.size and not any(pod_set.stage for pod_set in group.pod_counts.pod_sets)


def _explain_quorum_cap(group: Group) -> str:
    kind = group.sizing_owner.kind if group.sizing_owner else None
    if kind and kind.never_gang_scheduled:
        return f"the pods of a {kind.kind} are never gang-scheduled"
    remedy = "; set podManagementPolicy: Parallel" if kind is STATEFUL_SET else ""
    return f"the controller creates no more pods until the first is scheduled{remedy}"


def _is_above_maximum(key: str, text: str, policy: Policy) -> bool:
    is_timeout = key == names.PREFIX + "schedule-timeout" and not settings.find_value_error(key, text)
    return is_timeout and parse_duration(text) > policy.max_schedule_timeout


def _find_misspelling_warning(key: str) -> str | None:
    """Return a warning if the label or annotation `key` resembles a muster key but is not one."""
    prefix = _SIMILAR_PREFIX.match(key)
    if prefix is None or key in settings.KNOWN_KEYS:
        return None
    name = key[prefix.end() :].rpartition("/")[2][: names.MAX_LABEL_LENGTH].lower()
    warning = f"{key[:80]} is not a muster setting"
    if closest_names := get_close_matches(name, _KNOWN_NAMES, 1, _MIN_SIMILARITY):
        return f"{warning}; did you mean {names.PREFIX}{closest_names[0]}?"
    if key.startswith(names.PREFIX):
        return warning + ("; set priorityClassName on the pods" if name.startswith("priority") else "")
    # With an unknown name, a longer domain probably belongs to another project.
    if not _OTHER_TLD_PREFIX.match(key):
        return None
    return f"{warning}; muster's keys start with {names.PREFIX}"
