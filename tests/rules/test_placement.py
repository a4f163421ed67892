"""The nodes that an admission assigns, and the constraints and resources that it accounts for."""

import pytest
from msgspec.json import encode

from sandbox.manifests import build_pod
from tests.support.scenarios import (
    bind_pods,
    create_bound_pod,
    get_admissions,
    list_admitted_nodes,
    submit_gang,
    submit_single,
)
from webhook.api.gang import Reason
from webhook.api.pods import parse_pod
from webhook.api.selectors import LabelSelector

SOFT_SPREAD = {"topologySpreadConstraints": [{"whenUnsatisfiable": "ScheduleAnyway"}]}


def test_single_pods_are_bin_packed(create_cluster):
    cluster = create_cluster(node_count=24, gpus=8)
    keys = [submit_single(cluster) for _ in range(24)]
    assert len({*list_admitted_nodes(cluster, key) for key in keys}) == 3


def test_cpu_pod_avoids_nodes_with_idle_devices(cluster):
    cluster.add_node("cpu-only", cpu=64)
    assert list_admitted_nodes(cluster, submit_gang(cluster, 2, gpus=None, cpu=1)) == ["cpu-only"] * 2


def test_prefer_no_schedule_node_is_used_last(create_cluster):
    cluster = create_cluster(node_count=1, gpus=8)
    cluster.add_node("tainted", gpus=1, taints=[{"key": "k", "effect": "PreferNoSchedule"}])
    assert list_admitted_nodes(cluster, submit_single(cluster)) == ["node-0"]


@pytest.mark.parametrize(
    ("size", "options", "is_nominated"),
    [
        pytest.param(2, {}, True, id="several placements"),
        pytest.param(8, {}, False, id="it fills all nodes"),
        pytest.param(2, {"node_selector": {"kubernetes.io/hostname": "node-1"}}, False, id="one node"),
        pytest.param(2, {"pod_spec": SOFT_SPREAD}, False, id="its own preferences"),
    ],
)
def test_node_is_nominated_only_if_that_affects_binding(cluster, size, options, is_nominated):
    key = submit_gang(cluster, size, **options)
    assert {admission.needs_nomination for admission in get_admissions(cluster, key).values()} == {
        is_nominated
    }
    cluster.reconcile(key)
    assert {"nominatedNodeName" in pod["status"] for pod in cluster.list_pods(key)} == {is_nominated}


def test_usage_follows_a_pod_that_is_bound_elsewhere(cluster):
    first = submit_single(cluster)
    assert list_admitted_nodes(cluster, first) == ["node-0"]
    bind_pods(cluster, cluster.list_pods(first), "node-1")
    assert list_admitted_nodes(cluster, submit_single(cluster, gpus=4)) == ["node-0"]


@pytest.mark.parametrize("spec", [{"hostNetwork": True}, {}], ids=["hostNetwork", "hostPort"])
def test_host_port_is_allocated_once_per_node(create_cluster, spec):
    cluster = create_cluster(node_count=3)
    port = {"containerPort": 29500} | ({} if spec else {"hostPort": 29500})
    spec = spec | {"containers": [{"name": "main", "ports": [port]}]}
    first, second = (submit_gang(cluster, 2, pod_spec=spec) for _ in range(2))
    assert len(set(list_admitted_nodes(cluster, first))) == 2
    status = cluster.sync_status(second)
    assert status.reason == Reason.INSUFFICIENT_CAPACITY
    assert status.message == "Insufficient host port 29500/TCP: requested 2, free 1"


def test_pod_that_kube_scheduler_preempts_for_keeps_its_node(create_cluster):
    cluster = create_cluster(node_count=1, gpus=8)
    cluster.api.delete_object(create_bound_pod(cluster, "node-0", 4))
    preemptor = cluster.create_object(build_pod(gpus=8, restart_policy="Always", spec={"priority": 9}))
    cluster.run_cycle()
    cluster.kube_scheduler.mark_unschedulable(preemptor, "no node fits")
    cluster.api.patch_status(preemptor, nominatedNodeName="node-0")
    key = submit_gang(cluster, 2)
    cluster.run_cycle()
    cluster.advance_clock(20)
    assert not list_admitted_nodes(cluster, key)


@pytest.mark.parametrize(
    ("desired_cpu", "actual_cpu", "reason", "expected_cpu"),
    [(1, 4, "", 4), (4, 1, "Deferred", 4), (4, 1, "Infeasible", 1)],
)
def test_resize_is_counted_as_kube_scheduler_counts_it(desired_cpu, actual_cpu, reason, expected_cpu):
    status = {
        "conditions": [{"type": "PodResizePending", "status": "True", "reason": reason}],
        "containerStatuses": [{"name": "main", "resources": {"requests": {"cpu": str(actual_cpu)}}}],
    }
    manifest = build_pod(cpu=desired_cpu, node_name="node") | {"status": status}
    assert parse_pod(encode(manifest), LabelSelector()).requirements.requests["cpu"] == 1000 * expected_cpu
