"""The ProvisioningRequest and PodTemplates that ask the autoscaler for a gang's nodes."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from webhook.api import names
from webhook.api.gang import Gang
from webhook.api.meta import Json
from webhook.api.pod_spec import SchedulingSpec
from webhook.api.provisioning_requests import API_VERSION, build_request_name
from webhook.api.requirements import compute_requirements
from webhook.gang.provisioning import count_requested_pods, list_requested_pods
from webhook.gang.state import GroupState

MAX_POD_SETS = 32
# Fields outside `PodRequirements` that also decide which nodes a pod needs.
_SHAPE_FIELDS = ("affinity", "topologySpreadConstraints", "runtimeClassName", "resourceClaims", "nodeName")


class TooManyShapesError(Exception):
    pass


def build_manifests(state: GroupState, gang: Gang, pods: Sequence[Json]) -> tuple[list[Json], Json]:
    """Return the PodTemplates and the ProvisioningRequest for `pods`, all owned by `gang`."""
    count_by_shape: Counter[object] = Counter()
    pod_by_shape: dict[object, Json] = {}
    requested_uids = {pod.uid for pod in list_requested_pods(state)}
    for pod in (pod for pod in pods if pod["metadata"]["uid"] in requested_uids):
        shape = (
            compute_requirements(msgspec.convert(pod["spec"], SchedulingSpec)),
            msgspec.json.encode(list(map(pod["spec"].get, _SHAPE_FIELDS))),
        )
        count_by_shape[shape] += 1
        pod_by_shape.setdefault(shape, pod)
    if len(count_by_shape) > MAX_POD_SETS:
        raise TooManyShapesError(
            f"the gang has {len(count_by_shape)} pod shapes, and a request takes {MAX_POD_SETS}"
        )
    count_by_shape[count_by_shape.most_common(1)[0][0]] += (
        count_requested_pods(state) - count_by_shape.total()
    )
    name = build_request_name(gang)
    templates = [_build_template(gang, name, pod_by_shape[shape]) for shape in count_by_shape]
    spec: Json = {
        "provisioningClassName": state.settings.provisioning_class,
        "podSets": [
            {"podTemplateRef": {"name": template["metadata"]["name"]}, "count": count}
            for template, count in zip(templates, count_by_shape.values(), strict=True)
        ],
    }
    if state.settings.parameters:
        spec["parameters"] = dict(state.settings.parameters)
    return templates, _build_dependent(gang, API_VERSION, "ProvisioningRequest", name) | {"spec": spec}


def get_request_name(template_name: str) -> str:
    return template_name.rpartition("-")[0]


def _build_template(gang: Gang, request_name: str, pod: Json) -> Json:
    spec = {key: value for key, value in pod["spec"].items() if key != "ephemeralContainers"}
    if gates := [gate for gate in spec.pop("schedulingGates", ()) if gate["name"] != names.GATE]:
        spec["schedulingGates"] = gates
    for key in spec.keys() & {"containers", "initContainers"}:
        spec[key] = [_with_limits_as_requests(container) for container in spec[key]]
    template = {"metadata": {"labels": pod["metadata"].get("labels", {})}, "spec": spec}
    # The name hashes the content, so a template left by a crash is reused only if it is identical.
    name = f"{request_name}-{names.compute_short_hash(msgspec.json.encode(template).decode())}"
    return _build_dependent(gang, "v1", "PodTemplate", name) | {"template": template}


def _with_limits_as_requests(container: Json) -> Json:
    resources = container.get("resources") or {}
    requests = resources.get("limits", {}) | resources.get("requests", {})
    return container | {"resources": resources | {"requests": requests}} if requests else container


def _build_dependent(gang: Gang, api_version: str, kind: str, name: str) -> Json:
    labels = names.build_managed_labels(gang.name)
    metadata = {"name": name, "labels": labels, "ownerReferences": [gang.reference]}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata}
