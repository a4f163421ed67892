"""A preemption that is interrupted at one of its API requests, or whose preemptor cannot be bound."""

import contextlib
import re
import threading
import types

import pytest

from sandbox import manifests
from sandbox.api import wait_until
from sandbox.apiproxy import ApiProxy
from sandbox.install import NAME
from sandbox.namespace import is_running
from sandbox.pod_recorder import PodRecorder
from tests.cluster.gangs import build_gang_job, get_requeue_count, reject_writes
from tests.cluster.preemption import (
    assert_job_completes,
    assert_no_job_failures,
    build_job_array,
    build_urgent_job,
    create_pdb,
    ensure_priority_class,
    is_tracked,
    start_workload,
)

# The requests of a preemption, in order, as patterns for `BreakpointProxy`.
STEP_PATTERNS = {
    "store-preemption": r"/gangs/\S*/status .*\"victims\"",
    "nominate": r"^PATCH \S*/pods/urgent\S*/status .*nominatedNodeName",
    "store-eviction": r"/gangs/slow\S*/status .*\"Backoff\"",
    "suspend": r"^PATCH \S*/jobs/slow",
    "ungate": r"^PATCH \S*/pods/urgent.*schedulingGates",
    "resume": r"^PATCH \S*/jobs/slow.*\"suspend\":false",
}
# The second step of the eviction of a job array's pod. The first step removes its finalizer.
EVICTION_PATTERN = r"^POST (?!.*dryRun)\S*/eviction"


class BreakpointProxy(ApiProxy):
    _breakpoint = None

    @contextlib.contextmanager
    def set_breakpoint(self, pattern):
        """Block the requests whose "METHOD /path?query body" matches `pattern`, until the context exits.

        Yield a namespace with the Event `reached`. If its `should_drop` is set, blocked requests are then
        dropped, like those that a crashed process never sent. Otherwise they are forwarded.
        """
        self._breakpoint = state = types.SimpleNamespace(
            pattern=pattern, reached=threading.Event(), cleared=threading.Event(), should_drop=False
        )
        try:
            yield state
        finally:
            self._breakpoint = None
            state.cleared.set()

    def handle_request(self, handler, request):
        state = self._breakpoint
        if state and re.search(state.pattern, f"{request.request_line} {request.body.decode()}"):
            state.reached.set()
            state.cleared.wait()
            if state.should_drop:
                return handler.send_error_status(500)
        return super().handle_request(handler, request)


@pytest.fixture(scope="module")
def environment(module_cluster_factory):
    """Two replicas that fail closed, so that no pod bypasses the queue during a change of leader."""
    cluster = module_cluster_factory()
    with BreakpointProxy(cluster.control_plane) as proxy:
        muster = cluster.install_muster({"failurePolicy": "Fail"}, replicas=2, server=proxy.url)
        yield types.SimpleNamespace(cluster=cluster, muster=muster, proxy=proxy)


@pytest.fixture
def muster(environment, muster_log):
    muster_log.watch_installation(environment.muster)
    return environment.muster


@pytest.fixture
def proxy(environment):
    return environment.proxy


@pytest.fixture
def namespace(environment, muster):
    with contextlib.closing(environment.cluster.create_namespace()) as namespace:
        yield namespace


def replace_leader(muster, killed_leader):
    """Release the Lease of `killed_leader`, to avoid waiting for it to expire, and restart that replica."""
    muster.api.patch("Lease", {"spec": {"holderIdentity": ""}}, NAME)
    killed_leader.start()
    muster.wait_for_leader()


@contextlib.contextmanager
def interrupt_preemption(muster, proxy, namespace, manifest, pattern, *, should_crash=True):
    """Create the preemptor `manifest`, and yield it once muster's request that matches `pattern` is blocked.

    If `should_crash`, the leader is dead within the context, and another replica leads afterwards.
    """
    leader = muster.wait_for_leader()
    with proxy.set_breakpoint(pattern) as state:
        preemptor = namespace.create(manifest)
        assert state.reached.wait(20), f"muster sent no request that matches {pattern}"
        if not should_crash:
            yield preemptor
            return
        leader.kill()
        state.should_drop = True
    try:
        yield preemptor
    finally:
        replace_leader(muster, leader)


def start_bystander(namespace, **options):
    """Start a gang of two pods that is preemptible, but only after all work of the default priority."""
    priority_class = ensure_priority_class(namespace, 500)
    start_workload(namespace, build_gang_job("bystander", 2, priority_class=priority_class, **options))


def start_array(namespace):
    namespace.add_nodes(1, gpus=2)
    return start_workload(namespace, build_job_array("array", 2, pod_labels={"app": "array"}))


@pytest.mark.parametrize("step", STEP_PATTERNS)
def test_new_leader_finishes_preemption(muster, proxy, namespace, step):
    """The preemptor needs the nodes of `fast` and `slow`. `waiting` fits as soon as `fast` has stopped."""
    namespace.add_nodes(3, gpus=8)
    start_bystander(namespace, gpus=4)
    victims = [
        start_workload(namespace, build_gang_job(name, 2, gpus=4, backoff_limit=0, **options))
        for name, options in (("fast", {}), ("slow", {"terminate_seconds": 2}))
    ]
    waiting = namespace.create(manifests.build_job("waiting", gpus=8))
    namespace.wait_for_pods(waiting, 1)
    with PodRecorder(namespace) as recorder:
        manifest = build_urgent_job(namespace, 2, gpus=8)
        with interrupt_preemption(muster, proxy, namespace, manifest, STEP_PATTERNS[step]) as urgent:
            pass
        namespace.wait_for_pods(urgent, 2, is_running)
        assert recorder.list_bindings() == ["urgent"] * 2
        namespace.api.delete(waiting)
        namespace.wait_for_pods(waiting, 0)
        namespace.finish_pods(urgent)
        for victim in victims:
            namespace.wait_for_pods(victim, 2, is_running)
        assert recorder.count_stopped_pods() == {"fast": 2, "slow": 2}
    assert_no_job_failures(namespace)


def test_new_leader_finishes_eviction_of_array_pod(muster, proxy, namespace):
    array = start_array(namespace)
    with PodRecorder(namespace) as recorder:
        manifest = build_urgent_job(namespace)
        with interrupt_preemption(muster, proxy, namespace, manifest, EVICTION_PATTERN) as urgent:
            assert len(namespace.list_pods(array, is_tracked)) == 1
        namespace.wait_for_pods(urgent, 1, is_running)
        assert recorder.list_bindings() == ["urgent"]
        namespace.finish_pods(urgent)
        assert_job_completes(namespace, array)
        assert recorder.count_stopped_pods() == {"array": 1}


@pytest.mark.parametrize("change", ["preemptor-deleted", "namespace-disabled"])
def test_new_leader_restores_finalizer_if_eviction_is_obsolete(muster, proxy, namespace, change):
    array = start_array(namespace)
    with PodRecorder(namespace) as recorder:
        manifest = build_urgent_job(namespace)
        with interrupt_preemption(muster, proxy, namespace, manifest, EVICTION_PATTERN) as urgent:
            namespace.api.delete(urgent)
            namespace.wait_for_pods(urgent, 0)
            if change == "namespace-disabled":
                patch = {"metadata": {"labels": {"muster.dev/enabled": None}}}
                namespace.api.patch(namespace.namespace_object, patch)
        namespace.wait_for_pods(array, 2, is_tracked)
        assert_job_completes(namespace, array)
        assert recorder.count_stopped_pods() == {}


@pytest.mark.parametrize("should_crash", [False, True], ids=["same-leader", "new-leader"])
def test_finalizer_is_restored_if_pdb_refuses_second_step(muster, proxy, namespace, should_crash):
    array = start_array(namespace)
    with PodRecorder(namespace) as recorder:
        with interrupt_preemption(
            muster, proxy, namespace, build_urgent_job(namespace), EVICTION_PATTERN, should_crash=should_crash
        ) as urgent:
            create_pdb(namespace, "array", 2)
        namespace.wait_for_pods(array, 2, is_tracked)
        recorder.assert_stopped_pods({})
    assert_job_completes(namespace, array)
    namespace.wait_for_pods(urgent, 1, is_running)


def test_eviction_of_array_pod_is_retried_after_server_error(proxy, namespace):
    array = start_array(namespace)
    with PodRecorder(namespace) as recorder:
        with proxy.set_breakpoint(EVICTION_PATTERN) as state:
            urgent = namespace.create(build_urgent_job(namespace))
            assert state.reached.wait(20)
            state.should_drop = True
        namespace.wait_for_pods(urgent, 1, is_running)
        namespace.finish_pods(urgent)
        assert_job_completes(namespace, array)
        assert recorder.count_stopped_pods() == {"array": 1}


def test_uninstall_restores_finalizer_of_array_pod(cluster_factory, muster_log):
    cluster = cluster_factory()
    with BreakpointProxy(cluster.control_plane) as proxy:
        muster = cluster.install_muster(direct=True, server=proxy.url)
        namespace = cluster.create_namespace()
        array = start_array(namespace)
        with proxy.set_breakpoint(EVICTION_PATTERN) as state:
            urgent = namespace.create(build_urgent_job(namespace))
            assert state.reached.wait(20)
            muster.wait_for_leader().kill()
            state.should_drop = True
    # Once it is ungated, kube-scheduler would preempt for it, which does count as a failure.
    namespace.api.delete(urgent)
    namespace.wait_for_pods(urgent, 0)
    muster_log.expect_uninstall()
    assert "Traceback" not in muster.uninstall_release()
    assert len(namespace.list_pods(array, is_tracked)) == 2
    assert_job_completes(namespace, array)


def test_unbindable_preemptor_evicts_once_until_nodes_change(muster, namespace):
    """An admission policy rejects the preemptor's bindings, which muster cannot foresee."""
    nodes = namespace.add_nodes(2, gpus=2)
    start_bystander(namespace)
    victim = start_workload(namespace, build_gang_job("victim", 2, backoff_limit=0))
    settings = {"schedule-timeout": "2s", "requeue-backoff": "1s"}
    with PodRecorder(namespace) as recorder:
        with reject_writes(namespace, "CREATE", "pods/binding", "request.name.startsWith('urgent')"):
            urgent = namespace.create(build_urgent_job(namespace, 2, settings=settings))
            namespace.wait_for_gang(urgent, get_requeue_count)
            wait_until(lambda: recorder.list_bindings() == ["victim"] * 2, description="the victim to return")
            namespace.wait_for_phase(urgent, "Queued")
            recorder.assert_stopped_pods({"victim": 2})
            leader = muster.wait_for_leader()
            leader.kill()
            replace_leader(muster, leader)
            wait_until(lambda: muster.wait_for_leader().fetch_metric("muster_caught_up"))
            recorder.assert_stopped_pods({"victim": 2}, 2)
        for node in nodes:
            namespace.api.patch(node, {"metadata": {"labels": {"example.com/repaired": "true"}}})
        namespace.wait_for_pods(urgent, 2, is_running)
        assert recorder.count_stopped_pods() == {"victim": 4}
    assert namespace.list_pods(victim, is_running) == []
    assert_no_job_failures(namespace)


def test_unschedulable_single_pod_evicts_only_once(namespace):
    """The preemptor's pod affinity matches no pod, and no timeout requeues a single pod."""
    namespace.add_nodes(2, gpus=2)
    start_bystander(namespace)
    victim = start_workload(namespace, build_gang_job("victim", 2, backoff_limit=0))
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "absent"}}}
    pod_spec = {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}
    priority_class = ensure_priority_class(namespace)
    with PodRecorder(namespace) as recorder:
        namespace.create(manifests.build_pod("urgent", gpus=2, priority_class=priority_class, spec=pod_spec))
        wait_until(recorder.list_bindings, 45, description="the victim to return")
        namespace.wait_for_pods(victim, 2, is_running)
        recorder.assert_stopped_pods({"victim": 2}, 3)
    assert_no_job_failures(namespace)
