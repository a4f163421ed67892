"""No object in one namespace stops scheduling, gains a queue position or keeps capacity idle."""

import copy
import importlib
import random

import pytest

from sandbox.manifests import GPU, build_owner_reference, build_pod
from tests.kinds import children, manifests
from tests.kinds.cases import CASES
from tests.support.fake_controllers import get_node_name, get_uid
from tests.support.fuzzing import SEED_OBJECTS, corrupt_field
from tests.support.scenarios import (
    advance_clock_to,
    create_bound_pod,
    create_foreign_pod,
    find_wait,
    list_admitted_nodes,
    reject_pod_patches,
    start_group,
    submit_gang,
    submit_single,
)
from webhook.api import names
from webhook.api.gang import Reason
from webhook.api.meta import Key
from webhook.api.times import format_timestamp
from webhook.scheduler.decisions import WaitReason

RAY_CLUSTER = manifests.build_raycluster()
MPI_JOB = manifests.build_kubeflow_job("MPIJob", {"Worker": 1}, labels={names.MIN_MEMBERS: "1"})
FINISHED_STATUS = {
    "conditions": [{"type": "Succeeded", "status": "True", "lastTransitionTime": "2027-01-15T08:00:00Z"}]
}


def test_oversized_group_reserves_nothing(cluster):
    for name, size in (("x", "2000000000"), ("y", "100000")):
        cluster.create_object(build_pod(gpus=1, labels={names.GROUP: name, names.GROUP_SIZE: size}))
    oversized = submit_gang(cluster, 2_000_000_000, pod_count=1)
    assert len(list_admitted_nodes(cluster, submit_gang(cluster, 7))) == 7
    status = cluster.sync_status(oversized)
    assert status.reason == Reason.SIZE_LIMIT_EXCEEDED
    assert "100000 pods at most" in status.message


@pytest.mark.parametrize("enabled", [False, True])
def test_long_or_cyclic_owner_chain_blocks_nothing(cluster, enabled):
    cluster.set_namespace("team", enabled=enabled)
    manifest = build_pod(gates=["example.com/later"])
    pods = [cluster.create_object(manifest, skip_admission=True) for _ in range(2000)]
    for pod, owner in zip(pods, [*pods[1:], pods[0]], strict=True):
        cluster.api.patch_object(pod, {"metadata": {"ownerReferences": [build_owner_reference(owner)]}})
    cluster.remove_pod(pods[-1])
    assert len(list_admitted_nodes(cluster, submit_gang(cluster, 8, namespace="other"))) == 8


def test_many_distinct_gangs_are_admitted_in_one_cycle(create_cluster):
    cluster = create_cluster(node_count=110, gpus=0)
    keys = [submit_gang(cluster, 2, gpus=None, cpu=f"{100 + index}m") for index in range(400)]
    cluster.run_cycle()
    assert all(cluster.manager.assumed.get(key).admissions for key in keys)


@pytest.mark.parametrize(
    ("function_path", "get_requirements"),
    [
        ("webhook.gang.entries.build_entries", lambda state: state.main_requirements),
        ("webhook.scheduler.cycle_state.can_fit_request", lambda request: request.pod_sets[0].requirements),
    ],
    ids=["building entries", "scheduling"],
)
def test_internal_error_affects_only_its_group(cluster, monkeypatch, function_path, get_requirements):
    failing, other = submit_gang(cluster, 2, cpu=7), submit_gang(cluster, 8)
    module_name, function_name = function_path.rsplit(".", 1)
    function = getattr(importlib.import_module(module_name), function_name)

    def raise_for_failing_group(first_argument, *arguments, **keywords):
        if get_requirements(first_argument).requests.get("cpu") == 7000:
            raise ZeroDivisionError
        return function(first_argument, *arguments, **keywords)

    monkeypatch.setattr(function_path, raise_for_failing_group)
    cluster.allows_logged_errors = True
    cluster.run_cycle()
    assert len(list_admitted_nodes(cluster, other)) == 8
    status = cluster.sync_status(failing)
    assert status.reason == Reason.RECONCILE_ERROR
    assert "ZeroDivisionError" in status.message
    assert cluster.manager.driver.exclusion_count


def create_fuzzed_tree(cluster, objects, name_prefix, rng):
    """Create `objects`, owners first, with extreme requests and with corrupt fields in custom resources."""
    stored_by_uid = {}
    for obj in copy.deepcopy(objects):
        metadata = obj["metadata"]
        metadata["name"] = name_prefix + (metadata.get("name") or metadata["generateName"] + "0")
        for reference in metadata.get("ownerReferences", ()):
            if owner := stored_by_uid.get(reference["uid"]):
                reference |= {"name": owner["metadata"]["name"], "uid": get_uid(owner)}
        metadata.setdefault("annotations", {}).setdefault(names.MIN_MEMBERS, rng.choice(["all", "2"]))
        if obj["kind"] == "Pod":
            resource = rng.choice(["cpu", "memory", GPU, "a/b"])
            limits = {resource: rng.choice(["0", "1", "3", "1e1000", "0.0001", "9Ei"])}
            obj["spec"]["containers"][0]["resources"] = {"limits": limits}
            obj["spec"]["priority"] = rng.choice([0, 2**31 - 1, -(2**31)])
            obj["spec"].setdefault("schedulingGates", []).append({"name": names.GATE})
        else:
            # The API server validates a custom resource's metadata, and possibly nothing else.
            status = {"startTime": "2027-01-15T08:00:00Z", "conditions": [{}]}
            body = {"spec": obj.get("spec", {}), "status": status}
            for _ in range(rng.randint(0, 3) if "." in obj["apiVersion"] else 0):
                corrupt_field(body, rng)
            obj = {field: obj[field] for field in ("apiVersion", "kind", "metadata")} | body
        stored_by_uid[metadata.get("uid")] = cluster.create_object(obj)


@pytest.mark.parametrize("seed", range(8))
def test_fuzzed_objects_cause_no_failure(create_cluster, seed):
    rng, cluster = (
        random.Random(seed),
        create_cluster(autoscaler=bool(seed % 2), order=["fair", "arrival"][seed // 4]),
    )
    trees = [children.build_object_tree(case.manifest) for case in CASES.values()]
    trees += [[obj] for obj in SEED_OBJECTS[:11]]
    for index, tree in enumerate(rng.sample(trees, 25)):
        create_fuzzed_tree(cluster, tree, f"tree{index}-", rng)
    for seconds in (0, 7, 400, 4000):
        cluster.advance_clock(seconds)
        cluster.sync_statuses(sorted(cluster.manager.store.list_group_keys()))
        cluster.reconcile_all()
        for pod in cluster.api.list_objects("v1", "pods"):
            if pod["spec"]["schedulingGates"] or get_node_name(pod):
                continue
            if node_name := rng.choice(["", "node-0", "deleted"]):
                cluster.api.bind_pod(pod, node_name)
            elif rng.choice([False, True]):
                cluster.kube_scheduler.mark_unschedulable(pod, "no node fits")
    cluster.run_cycle()
    assert cluster.manager.informers.count_errors() == cluster.manager.driver.exclusion_count == 0


def test_group_with_rejected_writes_reserves_nothing(cluster):
    rejected, later = submit_gang(cluster, 8), submit_gang(cluster, 8, namespace="other")
    assert cluster.sync_status(rejected).phase == "Starting"
    hook = reject_pod_patches(cluster, "team", 403, "denied by a policy")
    cluster.reconcile(rejected)
    status = cluster.sync_status(rejected)
    assert (status.phase, status.reason) == ("Queued", Reason.RECONCILE_ERROR)
    assert "denied by a policy" in status.message
    start_group(cluster, later)
    # A dry run of the ungating is still rejected, so the group stays excluded.
    cluster.reconcile(rejected)
    assert find_wait(cluster, rejected) is None
    cluster.api.request_hooks.remove(hook)
    cluster.reconcile(rejected)
    assert find_wait(cluster, rejected).reason is WaitReason.INSUFFICIENT_CAPACITY


def test_queue_head_whose_writes_would_be_rejected_reserves_nothing(cluster):
    create_bound_pod(cluster, "node-0", 1)
    reject_pod_patches(cluster, "team", 403, "denied by a policy")
    submit_gang(cluster, 8)
    later = submit_single(cluster, namespace="other")
    for _ in range(8):
        cluster.step()
    assert cluster.find_gang(later).status.phase == "Running"


def test_transient_error_keeps_the_admission_for_a_grace_period(cluster):
    keys = [submit_gang(cluster, 8) for _ in range(2)]
    reject_pod_patches(cluster, "team", 429, "too many requests")
    cluster.reconcile(keys[0])
    assert [len(list_admitted_nodes(cluster, key)) for key in keys] == [8, 0]
    cluster.advance_clock(6)
    cluster.reconcile(keys[0])
    assert [len(list_admitted_nodes(cluster, key)) for key in keys] == [0, 8]


@pytest.mark.parametrize(
    ("scheduler", "is_unschedulable", "seconds"), [(None, True, 2), ("absent", False, 5)]
)
def test_released_gang_that_is_not_bound_loses_its_reservation(cluster, scheduler, is_unschedulable, seconds):
    first, later = submit_gang(cluster, 8, scheduler=scheduler), submit_gang(cluster, 8)
    cluster.reconcile(first)
    for pod in cluster.list_pods(first) if is_unschedulable else ():
        cluster.kube_scheduler.mark_unschedulable(pod, "no such claim")
    assert not list_admitted_nodes(cluster, later)
    cluster.advance_clock(seconds)
    assert len(list_admitted_nodes(cluster, later)) == 8


def test_pod_churn_does_not_renew_an_unschedulable_reservation(cluster):
    cluster.add_node("cpu-only")
    pod = create_foreign_pod(cluster, gpus=1, restart_policy="Always")
    cluster.kube_scheduler.mark_unschedulable(pod, "no such claim")
    key = submit_gang(cluster, 8)
    for _ in range(3):
        short_lived_pod = create_bound_pod(cluster, "cpu-only", None)
        cluster.advance_clock(0.5)
        cluster.run_cycle()
        cluster.remove_pod(short_lived_pod)
        cluster.advance_clock(0.5)
        cluster.run_cycle()
    assert len(list_admitted_nodes(cluster, key)) == 8


@pytest.mark.parametrize("change", ["replace a pod", "add a pod", "add an urgent group"])
def test_incomplete_group_cannot_extend_its_reservation(cluster, change):
    def create_member(group="incomplete", **options):
        return cluster.create_object(build_pod(gpus=1, settings={"group": group, "group-size": 8}, **options))

    last_pod, started_at = create_member(), cluster.now
    cluster.sync_status(cluster.get_group_key(last_pod))
    later = submit_gang(cluster, 8, namespace="other")
    for index in range(3):
        if change == "replace a pod":
            cluster.remove_pod(last_pod)
        if change == "add an urgent group":
            create_member(f"urgent-{index}", spec={"priority": 9})
        else:
            last_pod = create_member()
        advance_clock_to(cluster, started_at + 4.005 * (index + 1))
        cluster.run_cycle()
    assert len(list_admitted_nodes(cluster, later)) == 8


@pytest.mark.parametrize(
    ("owner", "restart_policy", "is_long_running"),
    [
        pytest.param(RAY_CLUSTER, "Never", True, id="a RayCluster"),
        pytest.param(MPI_JOB, "Always", False, id="a running MPIJob"),
        pytest.param(MPI_JOB | {"status": FINISHED_STATUS}, "Never", True, id="a finished MPIJob"),
        pytest.param(
            manifests.build_kubeflow_job("TFJob", {"PS": 1}) | {"status": FINISHED_STATUS},
            "OnFailure",
            True,
            id="a finished TFJob",
        ),
        pytest.param(None, "Never", False, id="a standalone pod"),
        pytest.param(None, "Always", True, id="a standalone server"),
    ],
)
@pytest.mark.parametrize("enabled", [True, False])
def test_owner_determines_whether_a_pod_is_long_running(
    cluster, owner, restart_policy, is_long_running, enabled
):
    cluster.set_namespace("other", enabled=enabled)
    if owner:
        owner = cluster.create_object(owner | {"metadata": owner["metadata"] | {"namespace": "other"}})
    create_bound_pod(cluster, "node-0", 4, owner=owner, namespace="other", restart_policy=restart_policy)
    cluster.advance_clock(10)
    expected = WaitReason.LONG_RUNNING_PODS if is_long_running else WaitReason.INSUFFICIENT_CAPACITY
    assert find_wait(cluster, submit_gang(cluster, 8)).reason is expected


@pytest.mark.parametrize("cause", ["deletion", "deadline"])
def test_overdue_pod_counts_as_long_running(cluster, cause):
    pod = create_bound_pod(
        cluster, "node-0", 4, spec={"activeDeadlineSeconds": 30} if cause == "deadline" else {}
    )
    if cause == "deletion":
        cluster.api.delete_object(pod, grace_seconds=30)
    head, later = submit_gang(cluster, 8), submit_gang(cluster, 4)
    assert not list_admitted_nodes(cluster, later)
    cluster.advance_clock(61)
    assert find_wait(cluster, head).reason is WaitReason.LONG_RUNNING_PODS
    assert len(list_admitted_nodes(cluster, later)) == 4


@pytest.mark.parametrize(
    "options", [{"node_name": "node-0"}, {"spec": {"priority": 2_000_000}}], ids=["bound", "high priority"]
)
def test_one_member_does_not_advance_its_gang(cluster, options):
    settings = {"group": "later", "group-size": 3}
    earlier = submit_gang(cluster, 8)
    cluster.create_object(build_pod(settings=settings, **options))
    for _ in range(2):
        cluster.create_object(build_pod(settings=settings, gpus=4))
    assert len(list_admitted_nodes(cluster, earlier)) == 8
    assert list_admitted_nodes(cluster, Key("team", "later")) == []


def test_edited_gang_creation_time_is_reverted(cluster):
    create_bound_pod(cluster, "node-0", 4)
    first, second = submit_gang(cluster, 8), submit_gang(cluster, 8)
    created_at = cluster.sync_status(second).created_at
    cluster.patch_gang(second, createdAt="2001-01-01T00:00:00.000000Z")
    cluster.replace_leader()
    assert find_wait(cluster, first).position == 1
    cluster.sync_status(second)
    assert cluster.find_gang(second).spec.created_at == created_at


def test_edited_pod_creation_time_is_ignored(cluster):
    create_bound_pod(cluster, "node-0", 4)
    first, second = submit_single(cluster, gpus=4), submit_single(cluster, gpus=4)
    annotations = {names.CREATED_AT: format_timestamp(cluster.now - 30)}
    cluster.api.patch_object(cluster.list_pods(second)[0], {"metadata": {"annotations": annotations}})
    assert list_admitted_nodes(cluster, first) == ["node-1"]
    assert list_admitted_nodes(cluster, second) == []
