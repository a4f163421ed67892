"""A pod's requests and eligible nodes, which must match kube-scheduler's computation."""

import json

import msgspec
import pytest

from sandbox.manifests import build_node
from webhook.api.nodes import parse_node
from webhook.api.pod_spec import SchedulingSpec
from webhook.api.requirements import compute_requirements
from webhook.scheduler.nodes import NodeIndex


def compute_spec_requirements(**spec):
    return compute_requirements(msgspec.convert(spec, SchedulingSpec))


def build_container(**requests):
    return {"resources": {"requests": requests}}


def build_sidecar(**requests):
    return build_container(**requests) | {"restartPolicy": "Always"}


REQUEST_CASES = {
    "nothing": ({"containers": [{}]}, {}),
    "zero": ({"containers": [build_container(cpu="0")]}, {}),
    "sum": (
        {"containers": [build_container(cpu="1"), build_container(cpu="500m", memory="1Ki")]},
        {"cpu": 1500, "memory": 1024},
    ),
    "init-per-resource": (
        {
            "initContainers": [build_container(cpu=3), build_container(cpu=2, memory=1)],
            "containers": [build_container(cpu=1, memory=5)],
        },
        {"cpu": 3000, "memory": 5},
    ),
    "sidecar": (
        {"initContainers": [build_sidecar(cpu=1)], "containers": [build_container(cpu=2)]},
        {"cpu": 3000},
    ),
    "init-after-sidecar": ({"initContainers": [build_sidecar(cpu=1), build_container(cpu=4)]}, {"cpu": 5000}),
    "init-before-sidecar": (
        {"initContainers": [build_container(cpu=4), build_sidecar(cpu=1)]},
        {"cpu": 4000},
    ),
    "overhead": ({"initContainers": [build_container(cpu=2)], "overhead": {"cpu": "250m"}}, {"cpu": 2250}),
    "limit-for-missing-request": (
        {"containers": [{"resources": {"limits": {"cpu": 2, "gpu": 1}, "requests": {"cpu": 0}}}]},
        {"gpu": 1},
    ),
    "pod-level": (
        {"containers": [build_container(cpu=1, gpu=1)], "overhead": {"cpu": 1}, **build_container(cpu=4)},
        {"cpu": 5000, "gpu": 1},
    ),
    "pod-level-limits": (
        {"containers": [build_container(cpu=1)], "resources": {"limits": {"cpu": 4, "memory": 9}}},
        {"cpu": 1000, "memory": 9},
    ),
}


@pytest.mark.parametrize("name", REQUEST_CASES)
def test_requests_match_kube_scheduler(name):
    spec, expected = REQUEST_CASES[name]
    assert compute_spec_requirements(**spec).requests == expected | {"pods": 1}


def matches_node(node, **spec):
    node_index = NodeIndex([parse_node(json.dumps(node).encode())])
    return bool(node_index.get_matching_nodes(compute_spec_requirements(**spec).constraints))


def build_term(*requirements, field="matchExpressions"):
    return {field: [{"key": key, "operator": op, "values": values} for key, op, *values in requirements]}


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ([build_term(("zone", "In", "a", "b"))], True),
        ([build_term(("absent", "In", ""))], False),
        ([build_term(("zone", "NotIn", "a"))], False),
        ([build_term(("absent", "NotIn", "a"))], True),
        ([build_term(("zone", "Exists"), ("absent", "DoesNotExist"))], True),
        ([build_term(("zone", "Exists"), ("absent", "Exists"))], False),
        ([build_term(("absent", "Exists")), build_term(("zone", "Exists"))], True),
        ([build_term(("cores", "Gt", "9"), ("cores", "Lt", "11"))], True),
        ([build_term(("cores", "Gt", "10")), build_term(("cores", "Lt", "10"))], False),
        ([build_term(("zone", "Gt", "1")), build_term(("absent", "Lt", "1"))], False),
        ([build_term(("driver", "Gt", "1"))], False),
        ([build_term(("metadata.name", "In", "n"), field="matchFields")], True),
        ([build_term(("metadata.name", "NotIn", "n"), field="matchFields")], False),
        ([{}], False),
        ([], False),
    ],
)
def test_required_node_affinity(terms, expected):
    node = build_node("n", labels={"zone": "a", "cores": "10", "driver": "5_3"})
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    assert matches_node(node, affinity={"nodeAffinity": required}) == expected


def test_node_selector_filters_but_preference_does_not():
    node = build_node("n", labels={"zone": "a"})
    preferred = {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"preference": build_term(("x", "Exists"))}]
    }
    assert matches_node(node, nodeSelector={"zone": "a"}, affinity={"nodeAffinity": preferred})
    assert not matches_node(node, nodeSelector={"zone": "a", "disk": ""})


@pytest.mark.parametrize(
    ("toleration", "expected"),
    [
        ({"key": "tier", "value": "5"}, True),
        ({"key": "tier", "value": "6"}, False),
        ({"key": "tier"}, False),
        ({"key": "tier", "operator": "Exists", "effect": "NoSchedule"}, True),
        ({"key": "tier", "operator": "Exists", "effect": "NoExecute"}, False),
        ({"key": "other", "operator": "Exists"}, False),
        ({"operator": "Exists"}, True),
        ({"key": "tier", "operator": "Gt", "value": "4"}, True),
        ({"key": "tier", "operator": "Gt", "value": "5"}, False),
        ({"key": "tier", "operator": "Lt", "value": "6"}, True),
    ],
    ids=str,
)
def test_tolerations(toleration, expected):
    node = build_node("n", taints=[{"key": "tier", "value": "5", "effect": "NoSchedule"}])
    assert matches_node(node, tolerations=[toleration]) == expected


@pytest.mark.parametrize(("effect", "expected"), [("NoExecute", False), ("PreferNoSchedule", True)])
def test_only_hard_taints_exclude_a_node(effect, expected):
    assert matches_node(build_node("n", taints=[{"key": "k", "effect": effect}])) == expected


def test_cordon_is_treated_as_a_taint():
    node = build_node("n") | {"spec": {"unschedulable": True}}
    assert not matches_node(node)
    assert matches_node(node, tolerations=[{"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}])


def test_equal_requirements_are_interned():
    requirements = compute_spec_requirements(containers=[build_container(cpu="1")])
    assert requirements is compute_spec_requirements(
        containers=[build_container(cpu="500m"), build_container(cpu="0.5")]
    )
    assert requirements is not compute_spec_requirements(containers=[build_container(cpu="1")], priority=1)
