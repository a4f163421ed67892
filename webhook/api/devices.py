"""Dynamic resource allocation (resource.k8s.io/v1): the fields needed to count devices by node and class."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

# Lazy, so that a cluster without ResourceSlices does not spend memory on CEL.
lazy import cel

from webhook.api.meta import (
    CachedObject,
    Json,
    ObjectMeta,
    get_count,
    get_field,
    get_identity_fields,
    intern_value,
    iter_field_values,
)
from webhook.api.requirements import DEVICE_CLASS_PREFIX, NodeSelector
from webhook.api.selectors import NodeSelectorTerm

API_VERSION = "resource.k8s.io/v1"
# (driver, pool, device name)
type DeviceId = tuple[str, str, str]


class Device(NamedTuple):
    name: str
    # The value of the CEL variable `device`, as JSON.
    selector_input: bytes
    # The device can be shared or partitioned, so a device count does not describe its capacity.
    is_divisible: bool


class ResourceSlice(CachedObject, kw_only=True):
    driver: str
    pool: str
    generation: int
    # Empty if the devices are not local to one node.
    node: str
    devices: tuple[Device, ...]


class DeviceClass(CachedObject, kw_only=True):
    selectors: tuple[str, ...]
    # `spec.extendedResourceName`, or else the class's implicit extended resource name.
    resource: str


class ResourceClaim(CachedObject, kw_only=True):
    """A ResourceClaim or a ResourceClaimTemplate."""

    # Device count by DeviceClass name. None if the requests cannot be expressed as counts.
    counts: Mapping[str, int] | None
    # The claim has selectors or constraints in addition to its classes.
    has_constraints: bool
    pod_uid: str = ""
    # kube-scheduler created the claim for an extended resource that the pod's requests already include.
    is_for_extended_resource: bool = False
    allocated_devices: tuple[DeviceId, ...] = ()
    # The DeviceClasses that must exist for the claim to be allocated. Empty once it is.
    required_classes: tuple[str, ...] = ()
    is_terminating: bool = False
    # The nodes that can reach the allocated devices, or None for all nodes.
    node_selector: NodeSelector | None = None
    # The first two UIDs in `status.reservedFor`, which tell whether a given pod is the only consumer.
    consumer_uids: tuple[str, ...] = ()


def _parse_metadata(obj: Json) -> ObjectMeta:
    return msgspec.convert(obj["metadata"], ObjectMeta)


def parse_resource_slice(obj: Json) -> ResourceSlice:
    spec = obj["spec"]
    untainted_devices = [
        device
        for device in iter_field_values(spec, "devices.*")
        if not any(effect != "None" for effect in iter_field_values(device, "taints.*.effect"))
    ]
    return ResourceSlice(
        **get_identity_fields(_parse_metadata(obj)),
        driver=spec["driver"],
        pool=spec["pool"]["name"],
        generation=get_count(spec, "pool.generation", 0),
        node=spec.get("nodeName", ""),
        devices=tuple(_parse_device(spec["driver"], device) for device in untainted_devices),
    )


def _parse_device(driver: str, device: Json) -> Device:
    attributes: dict[str, Json] = {driver: {}}
    for key, value in device.get("attributes", {}).items():
        domain, _, name = key.rpartition("/")
        attributes.setdefault(domain or driver, {})[name] = next(iter(value.values()), None)
    return Device(
        name=device["name"],
        selector_input=msgspec.json.encode({"driver": driver, "attributes": attributes}),
        is_divisible=bool(device.get("allowMultipleAllocations") or device.get("consumesCounters")),
    )


def parse_device_class(obj: Json) -> DeviceClass:
    meta = _parse_metadata(obj)
    resource = get_field(obj, "spec.extendedResourceName") or DEVICE_CLASS_PREFIX + meta.name
    return DeviceClass(
        **get_identity_fields(meta),
        selectors=tuple(iter_field_values(obj, "spec.selectors.*.cel.expression")),
        resource=resource,
    )


def parse_resource_claim(obj: Json) -> ResourceClaim:
    meta = _parse_metadata(obj)
    devices = get_field(obj, "spec.devices") or get_field(obj, "spec.spec.devices")
    requests = [request.get("exactly", {}) for request in iter_field_values(devices, "requests.*")]
    counts: Counter[str] = Counter()
    for request in requests:
        count = 0 if request.get("adminAccess") else get_count(request, "count", 1)
        counts[request.get("deviceClassName", "")] += count
    is_uncountable = "" in counts or any(request.get("allocationMode") == "All" for request in requests)
    has_selectors = any(request.get("selectors") for request in requests)
    owner, allocation = meta.find_controller(), get_field(obj, "status.allocation")
    class_names = {
        *iter_field_values(devices, "requests.*.exactly.deviceClassName"),
        *iter_field_values(devices, "requests.*.firstAvailable.*.deviceClassName"),
    }
    terms = get_field(allocation, "nodeSelector.nodeSelectorTerms")
    return ResourceClaim(
        **get_identity_fields(meta),
        counts=None if is_uncountable else +counts,
        has_constraints=has_selectors or bool(get_field(devices, "constraints")),
        pod_uid=owner.uid if owner and owner.kind == "Pod" else "",
        is_for_extended_resource="resource.kubernetes.io/extended-resource-claim" in (meta.annotations or ()),
        allocated_devices=tuple(
            (result["driver"], result["pool"], result["device"])
            for result in iter_field_values(obj, "status.allocation.devices.results.*")
            if not result.get("adminAccess")
        ),
        required_classes=intern_value(tuple(sorted(class_names))) if allocation is None else (),
        is_terminating=bool(meta.deletion_timestamp),
        node_selector=intern_value(msgspec.convert(terms, tuple[NodeSelectorTerm, ...])) if terms else None,
        consumer_uids=tuple(iter_field_values(obj, "status.reservedFor.*.uid"))[:2],
    )


def matches_device_class(device_class: DeviceClass, device: Device) -> bool | None:
    """Return whether `device` matches every selector of `device_class`.

    Return None if a selector cannot be evaluated in standard CEL, for example if it uses `quantity()`.
    """
    context = {"device": msgspec.json.decode(device.selector_input)}
    try:
        return all(
            _compile_expression(expression).execute(context) is True for expression in device_class.selectors
        )
    except Exception:
        return None


@lru_cache(maxsize=256)
def _compile_expression(expression: str) -> Any:
    return cel.compile(expression)
