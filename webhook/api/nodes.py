"""Nodes, reduced to the fields that scheduling needs."""

import sys

import msgspec
from msgspec import Raw, Struct

from webhook.api.meta import CachedObject, ObjectMeta, get_identity_fields
from webhook.api.pod_spec import Quantities
from webhook.api.quantity import parse_quantity
from webhook.api.selectors import Taint

_CORDON_TAINT = Taint("node.kubernetes.io/unschedulable", "NoSchedule")


class Node(CachedObject, kw_only=True):
    labels: dict[str, str] = {}
    taints: frozenset[Taint] = frozenset()
    allocatable: dict[str, int] = {}


class _NodeSpec(Struct):
    unschedulable: bool = False
    taints: list[Taint] = []


class _NodeStatus(Struct):
    allocatable: Quantities = {}


class _WireNode(Struct):
    metadata: ObjectMeta
    spec: _NodeSpec = msgspec.field(default_factory=_NodeSpec)
    status: _NodeStatus = msgspec.field(default_factory=_NodeStatus)


def parse_node(raw: bytes | Raw) -> Node:
    wire = msgspec.json.decode(raw, type=_WireNode)
    taints = wire.spec.taints
    return Node(
        **get_identity_fields(wire.metadata),
        labels={sys.intern(key): sys.intern(value) for key, value in (wire.metadata.labels or {}).items()},
        taints=frozenset([*taints, _CORDON_TAINT] if wire.spec.unschedulable else taints),
        allocatable={name: parse_quantity(name, text) for name, text in wire.status.allocatable.items()},
    )
