"""The rows of `kubectl muster nodes`: used, reserved and free capacity per node and resource."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from math import ceil

from msgspec import Struct
from msgspec.structs import replace

from webhook.api.gang import Gang
from webhook.api.meta import Key
from webhook.api.nodes import Node
from webhook.api.pods import Pod
from webhook.api.quantity import parse_quantity
from webhook.api.queue_status import compute_reserved_idle
from webhook.api.requirements import is_device
from webhook.cache.devices import DeviceInventory
from webhook.kubectl.queue import format_workload, get_sort_key

_UNAVAILABLE_REASON_BY_TAINT = {
    "node.kubernetes.io/unreachable": "unreachable",
    "node.kubernetes.io/not-ready": "not ready",
    "node.kubernetes.io/unschedulable": "cordoned",
}


class Allocation(Struct, kw_only=True):
    """One workload's amount of a resource on a node. The field names are the public JSON keys."""

    namespace: str
    workload: str
    amount: int


class NodeRow(Struct, kw_only=True, rename="camel"):
    """One resource of one node, with CPU in millicores. The field names are the public JSON keys."""

    node: str
    resource: str
    # The node's topology labels, widest level first.
    domain: dict[str, str]
    allocatable: int
    used: int
    reserved: int
    free: int
    # The reason that the node accepts no new pods, or None. If it is set, `free` is 0.
    unavailable: str | None
    used_by: list[Allocation]
    # Amounts count only idle capacity. A reservation may also cover capacity that is still in use.
    reserved_for: list[Allocation]


def add_device_resources(
    nodes: Iterable[Node], pods: Iterable[Pod], devices: DeviceInventory
) -> tuple[list[Node], list[Pod]]:
    """Return copies of `nodes` and `pods` with each DeviceClass as a resource, as the scheduler counts it."""
    devices.rebuild_classes()
    return (
        devices.add_to_nodes(nodes),
        [replace(pod, requirements=devices.compute_requirements(pod)) for pod in pods],
    )


def list_default_resources(nodes: Iterable[Node]) -> list[str]:
    """Return the device resources of `nodes`, or only cpu if there are none."""
    resources = {resource for node in nodes for resource, amount in node.allocatable.items() if amount}
    return sorted(filter(is_device, resources)) or ["cpu"]


def build_node_rows(
    nodes: Sequence[Node],
    pods: Iterable[Pod],
    gangs: Sequence[Gang],
    *,
    resources: Sequence[str],
    levels: Sequence[str],
) -> list[NodeRow]:
    """Return rows ordered by resource, then by the values of the node labels `levels`, then by node name."""
    gangs_by_key = {gang.key: gang for gang in gangs}
    # (node, resource) -> (namespace, workload) -> amount
    usage: dict[tuple[str, str], Counter[Key]] = defaultdict(Counter)
    for pod in pods:
        requests = pod.requirements.requests
        for resource in () if pod.finished else requests.keys() & resources:
            workload = _format_pod_workload(pod, gangs_by_key)
            usage[pod.node, resource][Key(pod.namespace, workload)] += requests[resource]
    nodes = sorted(nodes, key=lambda node: ([node.labels.get(level, "") for level in levels], node.name))
    rows = {
        (node.name, resource): _build_node_row(node, resource, usage[node.name, resource], levels)
        for resource in resources
        for node in nodes
        if node.allocatable.get(resource) or usage[node.name, resource]
    }
    for gang in sorted((gang for gang in gangs if gang.status.reserved_nodes), key=get_sort_key):
        for resource in gang.status.requests.keys() & resources:
            row_keys = [(node_name, resource) for node_name in gang.status.reserved_nodes]
            _apply_reservation(gang, resource, [rows[key] for key in row_keys if key in rows])
    return list(rows.values())


def _format_pod_workload(pod: Pod, gangs_by_key: dict[Key, Gang]) -> str:
    gang, owner = gangs_by_key.get(Key(pod.namespace, pod.group_label or "")), pod.grouping.owner
    if gang and (gang.status.workloads or gang.spec.size > 1):
        return format_workload(gang)
    return f"{owner.kind.lower()}/{owner.name}" if owner else f"pod/{pod.name}"


def _build_node_row(node: Node, resource: str, usage: Counter[Key], levels: Sequence[str]) -> NodeRow:
    taints = {taint.key for taint in node.taints}
    unavailable = next(
        (reason for key, reason in _UNAVAILABLE_REASON_BY_TAINT.items() if key in taints), None
    )
    allocatable, used = node.allocatable.get(resource, 0), usage.total()
    allocations = [
        Allocation(namespace=namespace, workload=workload, amount=amount)
        for (namespace, workload), amount in sorted(usage.items())
    ]
    return NodeRow(
        node=node.name,
        resource=resource,
        domain={level: node.labels[level] for level in levels if level in node.labels},
        allocatable=allocatable,
        used=used,
        reserved=0,
        free=0 if unavailable else max(0, allocatable - used),
        unavailable=unavailable,
        used_by=sorted(allocations, key=lambda allocation: -allocation.amount),
        reserved_for=[],
    )


def _compute_quorum_request(gang: Gang, resource: str) -> int:
    """Scale `status.requests`, which covers all pods of `gang`, to its quorum, which alone is reserved."""
    total, pod_count = parse_quantity(resource, gang.status.requests[resource]), gang.status.pods or 1
    return min(total, ceil(total * gang.spec.min_members / pod_count))


def _apply_reservation(gang: Gang, resource: str, rows: Sequence[NodeRow]) -> None:
    """Move the capacity that `gang` keeps idle from `free` to `reserved` in `rows`."""
    idle_amounts = compute_reserved_idle(_compute_quorum_request(gang, resource), [row.free for row in rows])
    workload = format_workload(gang)
    for row, amount in zip(rows, idle_amounts, strict=True):
        row.free -= amount
        row.reserved += amount
        row.reserved_for.append(Allocation(namespace=gang.namespace, workload=workload, amount=amount))
