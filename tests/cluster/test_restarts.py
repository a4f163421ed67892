"""muster recovers from a crash at any point, because all its state is in the API server.

To crash at an exact point, a test has the API server reject the next write and kills muster meanwhile.
"""

import contextlib
import re

import pytest

from sandbox import crds
from sandbox.api import assert_consistently, wait_until
from sandbox.autoscaler import FakeAutoscaler
from sandbox.controlplane import ControlPlane
from sandbox.install import NAME, Installation
from sandbox.kubelet import FakeKubelet
from sandbox.namespace import NamespaceFixture, is_bound, is_gated, is_running
from tests.cluster.gangs import (
    SKIP_CAPACITY_CHECK,
    assert_stays_gated,
    build_gang_job,
    build_member_pod,
    get_release_order,
    get_requeue_count,
    reject_writes,
    start_unqueued_job,
    wait_for_completion,
    wait_for_eviction,
    wait_for_suspension,
)

REJECTION_MESSAGE = "refused by the test"


@pytest.fixture(scope="module")
def restartable_cluster():
    """An `Installation` whose replicas these tests may kill, and the kubelet of its cluster."""
    with ControlPlane() as control_plane, FakeKubelet(control_plane.api) as kubelet:
        crds.install_crds(control_plane.api, ["provisioningrequests.autoscaling.x-k8s.io"])
        with Installation(control_plane, direct=True) as installation:
            yield installation, kubelet


@pytest.fixture
def muster(restartable_cluster, muster_log):
    installation, _ = restartable_cluster
    if not installation.list_live_replicas():
        restart_muster(installation)
    muster_log.watch_installation(installation)
    muster_log.allow_pattern(REJECTION_MESSAGE)
    return installation


@pytest.fixture
def namespace(restartable_cluster, muster):
    with contextlib.closing(NamespaceFixture(muster.control_plane, restartable_cluster[1])) as namespace:
        yield namespace


def kill_replicas(muster):
    for replica in muster.list_live_replicas():
        replica.kill()
    # Release the Lease, so that the next replica does not wait for it to expire.
    muster.api.patch("Lease", {"spec": {"holderIdentity": ""}}, NAME)


def restart_muster(muster):
    muster.start_replica()
    muster.wait_for_webhook()
    muster.wait_for_leader()


def wait_for_rejected_write(namespace):
    """Wait until the policy has rejected a write besides the one probe that `reject_writes` sends."""

    def count_rejections():
        metrics = namespace.api.send_request("GET", "/metrics").data.decode()
        match = re.search(rf'policy_check_total.*"deny".*"{namespace.name}".* (\d+)', metrics)
        return int(match[1]) if match else 0

    wait_until(
        count_rejections,
        predicate=lambda count: count > 1,
        description="muster to attempt the write",
        interval=0.3,
    )


def test_queue_order_survives_restart(namespace, muster):
    namespace.add_nodes(1, gpus=2)
    blocker = start_unqueued_job(namespace, 2)
    names = ["e", "b", "d", "a", "c"]
    jobs = [namespace.create(build_gang_job(name, 2, run_seconds=0.1)) for name in names]
    namespace.wait_for_pods(None, 10, is_gated)
    kill_replicas(muster)
    namespace.finish_pods(blocker)
    restart_muster(muster)
    for job in jobs:
        wait_for_completion(namespace, job)
    assert get_release_order(namespace) == [name for name in names for _ in range(2)]


def test_partial_release_is_completed_first_after_restart(namespace, muster):
    namespace.add_nodes(1, gpus=4)
    # This gang is older, but its foreign gate lets the next gang be released first.
    earlier = namespace.create(build_gang_job("earlier", 2, gates=["example.com/other"]))
    with reject_writes(namespace, "UPDATE", "pods", "object.metadata.name.startsWith('partial-3')"):
        partial = namespace.create(build_gang_job("partial", 4, spec={"completionMode": "Indexed"}))
        wait_until(lambda: namespace.list_pods(partial, is_bound), description="the release to begin")
        kill_replicas(muster)
    assert namespace.list_pods(partial, is_gated)
    remove_gate_patch = {"spec": {"schedulingGates": [{"name": "example.com/other", "$patch": "delete"}]}}
    for pod in namespace.list_pods(earlier):
        namespace.api.patch(pod, remove_gate_patch, type="strategic")
    restart_muster(muster)
    namespace.wait_for_pods(partial, 4, is_running)
    assert_stays_gated(namespace, earlier, 2)


def test_members_created_during_downtime_count(namespace, muster):
    namespace.add_nodes(1, gpus=4)
    blocker = start_unqueued_job(namespace, 3)
    scaled = namespace.create(build_gang_job("scaled", 2, completions=4))
    namespace.wait_for_pods(scaled, 2, is_gated)
    assert is_gated(namespace.create(build_member_pod("named", 3, gpus=None)))

    kill_replicas(muster)
    namespace.api.patch(scaled, {"spec": {"parallelism": 4}})
    namespace.wait_for_pods(scaled, 2, lambda pod: not is_gated(pod))
    assert not is_gated(namespace.create(build_member_pod("named", 3, gpus=None)))
    ungated = namespace.create(build_gang_job("ungated", 2, gpus=None, completions=3))
    namespace.wait_for_pods(ungated, 2, is_running)
    restart_muster(muster)

    namespace.create(build_member_pod("named", 3, gpus=None))
    namespace.api.patch(ungated, {"spec": {"parallelism": 3}})
    namespace.finish_pods(blocker)
    namespace.wait_for_pods(None, 4 + 3 + 3, is_running)


@pytest.mark.parametrize(
    ("resource", "match_expression"),
    [
        ("jobs", "object.spec.suspend"),
        ("gangs/status", "object.status.phase == 'Backoff'"),
        ("jobs", "oldObject.spec.suspend && !object.spec.suspend"),
        (
            "gangs/status",
            "oldObject.?status.?phase.orValue('') == 'Backoff' && object.status.phase != 'Backoff'",
        ),
    ],
    ids=["suspending", "persisting-eviction", "resuming", "persisting-backoff-end"],
)
def test_requeue_is_counted_once_after_crash(namespace, muster, resource, match_expression):
    settings = SKIP_CAPACITY_CHECK | {"schedule-timeout": "1s", "requeue-backoff": "1s"}
    with reject_writes(namespace, "UPDATE", resource, match_expression):
        job = namespace.create(build_gang_job("job", 2, settings, backoff_limit=0, ready=False))
        wait_for_rejected_write(namespace)
        kill_replicas(muster)
    # Raise the timeout, so that the next attempt is not requeued too.
    if namespace.api.get(job)["spec"]["suspend"] or get_requeue_count(namespace.find_gang(job)):
        namespace.api.patch(job, {"metadata": {"annotations": {"muster.dev/schedule-timeout": "10m"}}})
    restart_muster(muster)
    namespace.wait_for_gang(job, get_requeue_count)
    namespace.api.patch(job, {"metadata": {"annotations": {"muster.dev/schedule-timeout": "10m"}}})
    namespace.wait_for_phase(job, "Starting")
    wait_for_suspension(namespace, job, False)
    namespace.add_nodes(1, gpus=2)
    namespace.wait_for_pods(job, 2, is_running)
    namespace.finish_pods(job)
    assert wait_for_completion(namespace, job).get("failed", 0) == 0
    assert get_requeue_count(namespace.find_gang(job)) == 1


def test_deleting_gang_in_backoff_resumes_owner(namespace, muster):
    settings = SKIP_CAPACITY_CHECK | {"schedule-timeout": "2s", "requeue-backoff": "1h"}
    deleted_while_up, deleted_while_down = jobs = [
        namespace.create(build_gang_job(name, 2, settings, backoff_limit=0)) for name in ("up", "down")
    ]
    gangs = [wait_for_eviction(namespace, job, "ScheduleTimeout") for job in jobs]
    namespace.wait_for_pods(None, 0)
    namespace.add_nodes(1, gpus=4)

    namespace.api.delete(gangs[0])
    namespace.wait_for_phase(deleted_while_up, "Running")
    kill_replicas(muster)
    namespace.api.delete(gangs[1])
    restart_muster(muster)
    namespace.wait_for_phase(deleted_while_down, "Running")
    for job, gang in zip(jobs, gangs, strict=True):
        wait_for_suspension(namespace, job, False)
        assert namespace.find_gang(job)["spec"]["createdAt"] == gang["spec"]["createdAt"]


def test_crash_before_provisioning_request_leaks_nothing(namespace, muster):
    namespace.add_nodes(1, gpus=2)
    settings = {"provisioning-class": "check-capacity.autoscaling.x-k8s.io"}
    with reject_writes(namespace, "CREATE", "provisioningrequests"):
        retained, deleted = (
            namespace.create(build_gang_job(name, 2, settings)) for name in ("retained", "deleted")
        )
        templates = wait_until(
            lambda: namespace.api.list("PodTemplate"), predicate=lambda templates: len(templates) == 2
        )
        kill_replicas(muster)
    assert [template["metadata"]["ownerReferences"][0]["kind"] for template in templates] == ["Gang", "Gang"]
    namespace.api.delete(deleted)
    wait_until(lambda: len(namespace.api.list("PodTemplate")) == 1, description="the garbage collector")
    with FakeAutoscaler(namespace.api) as autoscaler:
        restart_muster(muster)
        namespace.wait_for_pods(retained, 2, is_running)
    assert (len(autoscaler.requests), autoscaler.failed_request_names) == (1, [])
    assert len(namespace.api.list("PodTemplate")) == 1


def test_smaller_gang_bypasses_head_after_pass_after(namespace, muster):
    namespace.add_nodes(1, gpus=4)
    start_unqueued_job(namespace, 2)
    large, small = (
        namespace.create(build_gang_job(name, size)) for name, size in (("large", 4), ("small", 2))
    )
    assert_stays_gated(namespace, small, 2, "behind an earlier entry")
    assert_consistently(lambda: namespace.list_pods(small, is_bound) == [], 1)
    try:
        muster.upgrade_release({"passAfter": "2s"}, restart=False)
        kill_replicas(muster)
        restart_muster(muster)
        namespace.wait_for_pods(small, 2, is_running)
        assert_stays_gated(namespace, large, 4)
    finally:
        muster.upgrade_release({"passAfter": ""}, restart=False)
        kill_replicas(muster)
