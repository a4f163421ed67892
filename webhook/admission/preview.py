"""Predicts the children of a manifest, and the group of its pods, before any of them exists."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from webhook.api.groups import Group, find_group
from webhook.api.kinds import Kind
from webhook.api.meta import Json, MetadataValues, ObjectMeta, get_field, iter_field_values
from webhook.api.policy import Policy
from webhook.api.workloads import build_placeholder_owners, parse_templates, parse_workload


class TypedManifest(NamedTuple):
    kind: Kind
    obj: Json


def expand_child(kind: Kind, obj: Json) -> list[TypedManifest]:
    """Return the child workload that `obj` would create, if it has one, followed by `obj`."""
    child = kind.child
    if child is None or (spec := get_field(obj, child.spec_path)) is None:
        return [TypedManifest(kind, obj)]
    child_metadata = child.spec_path.endswith(".spec") and get_field(
        obj, child.spec_path.removesuffix("spec") + "metadata"
    )
    metadata = (child_metadata if isinstance(child_metadata, dict) else {}) | {
        "name": get_field(obj, "metadata.name", ""),
        "uid": get_field(obj, "metadata.uid", ""),
    }
    return [TypedManifest(child.kind, {"metadata": metadata, "spec": spec}), TypedManifest(kind, obj)]


def iter_job_templates(kind: Kind, obj: Json) -> Iterator[Json]:
    """Yield the Job templates that enclose the pod templates of `obj`, as those of a JobSet do."""
    for path in kind.template_paths:
        if path.endswith(".template.spec.template"):
            templates = iter_field_values(obj, path.removesuffix(".spec.template"))
            yield from (template for template in templates if isinstance(template, dict))


def list_metadata(kind: Kind, obj: Json) -> list[ObjectMeta]:
    """Return every metadata block in `obj` that can contain a setting, starting with the object's own."""
    all_metadata = []
    for manifest in reversed(expand_child(kind, obj)):
        for owner in (manifest.obj, *iter_job_templates(*manifest)):
            all_metadata.append(msgspec.convert(owner.get("metadata") or {}, ObjectMeta))
        all_metadata += [template.metadata for template in parse_templates(*manifest) if template.metadata]
    return all_metadata


def preview_group(kind: Kind, obj: Json, namespace_values: MetadataValues, policy: Policy) -> Group | None:
    """Return the group of the first pod of `obj`, or None if its size is unknown or the pod is exempt."""
    chain = [parse_workload(manifest.kind, manifest.obj) for manifest in expand_child(kind, obj)]
    pod_owner = chain[0]
    pod_owner.pod_counts = pod_owner.pod_counts or kind.estimate_pods(obj)
    if pod_owner.pod_counts is None:
        return None
    pod = msgspec.structs.replace(pod_owner.template_grouping, name=f"{pod_owner.name}-0")
    return find_group(
        pod, [*build_placeholder_owners(pod_owner), *chain], namespace_values, policy, lambda: pod_owner.name
    )
