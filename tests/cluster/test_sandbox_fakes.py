"""The sandbox's fakes must act as the real components do, or tests of muster would miss or invent faults."""

import time
from datetime import datetime

import pytest

from sandbox import crds, manifests
from sandbox.api import Api, assert_consistently, wait_until
from sandbox.apiproxy import ApiProxy
from sandbox.autoscaler import FakeAutoscaler
from sandbox.namespace import is_running
from sandbox.timeline import PodTimeline


def start_pod(namespace, **options):
    """Create a bound pod that muster ignores, and return it once it has a `startTime`."""
    pod = namespace.create(manifests.build_pod(node_name="node", settings={"ignore": True}, **options))
    return wait_until(lambda: namespace.api.get(pod), predicate=lambda pod: "startTime" in pod["status"])


def wait_for_pod_phase(namespace, pod, phase, timeout=10):
    return wait_until(
        lambda: namespace.api.get(pod)["status"], timeout, predicate=lambda status: status["phase"] == phase
    )


def get_exit_code(status):
    return status["containerStatuses"][0]["state"]["terminated"]["exitCode"]


def test_deadline_counts_from_the_start_time(namespace):
    initial = start_pod(namespace, spec={"activeDeadlineSeconds": 2}, terminate_exit_code=0)
    initializing = start_pod(namespace, spec={"activeDeadlineSeconds": 2}, init_seconds=3600)
    added, lowered = start_pod(namespace), start_pod(namespace, spec={"activeDeadlineSeconds": 3600})
    start_time = datetime.fromisoformat(initial["status"]["startTime"])
    assert get_exit_code(wait_for_pod_phase(namespace, initial, "Failed")) == 0
    assert time.time() >= start_time.timestamp() + 2

    for pod in (added, lowered):
        namespace.api.patch_status(pod, {"startTime": "2020-01-01T00:00:00Z"})
        namespace.api.patch(pod, {"spec": {"activeDeadlineSeconds": 600}})
    for pod in (initial, initializing, added, lowered):
        assert wait_for_pod_phase(namespace, pod, "Failed")["reason"] == "DeadlineExceeded"


def test_expired_pod_does_not_complete_later(namespace):
    pod = start_pod(namespace, spec={"activeDeadlineSeconds": 1}, run_seconds=1.5)
    assert get_exit_code(wait_for_pod_phase(namespace, pod, "Failed")) == 143
    assert_consistently(lambda: namespace.api.get(pod)["status"]["phase"], 1.7, predicate="Failed".__eq__)


def test_init_container_runs_before_the_pod_is_ready(namespace):
    pod = start_pod(namespace, init_seconds=1)
    status = pod["status"]
    assert status["phase"] == "Pending"
    assert "running" in status["initContainerStatuses"][0]["state"]
    assert status["containerStatuses"][0]["state"] == {"waiting": {"reason": "PodInitializing"}}

    running_status = wait_for_pod_phase(namespace, pod, "Running")
    assert running_status["initContainerStatuses"][0]["state"]["terminated"]["exitCode"] == 0
    assert running_status["containerStatuses"][0]["ready"]
    assert running_status["startTime"] == status["startTime"]


@pytest.mark.parametrize(
    ("options", "phase", "exit_code"), [({}, "Failed", 143), ({"terminate_exit_code": 0}, "Succeeded", 0)]
)
def test_deleted_pod_exits_with_its_termination_code(namespace, options, phase, exit_code):
    pod = start_pod(namespace, **options)
    namespace.api.patch(pod, {"metadata": {"finalizers": ["example.com/retain"]}})
    namespace.api.delete(pod)
    status = wait_for_pod_phase(namespace, pod, phase)
    namespace.api.patch(pod, {"metadata": {"finalizers": None}})
    assert get_exit_code(status) == exit_code


def test_fakes_catch_up_after_their_watches_expire(cluster_factory):
    cluster = cluster_factory(scheduler=False, controller_manager=False)
    control_plane, api = cluster.control_plane, cluster.api
    crds.install_crds(api, ["provisioningrequests.autoscaling.x-k8s.io"])
    api.create(manifests.build_pod_template("template"))
    with ApiProxy(control_plane) as proxy:
        proxied_api = Api(proxy.url, control_plane._tokens["admin"], control_plane.ca_file)
        with PodTimeline(proxied_api) as timeline, FakeAutoscaler(proxied_api) as autoscaler:
            with proxy.fail_requests("PATCH .*/status"):
                with proxy.fail_requests("/pods|/provisioningrequests"):
                    api.create(manifests.build_pod("before", node_name="node", labels={"job-name": "job"}))
                    api.create(manifests.build_provisioning_request("request", ["template"]))
                    control_plane.restart_apiserver()
                    pod = api.create(
                        manifests.build_pod("after", node_name="node", labels={"job-name": "job"})
                    )
                wait_until(
                    lambda: proxy.list_requests("PATCH .*/status"), description="a failed status patch"
                )
            assert api.get(autoscaler.wait_for_request(1))["status"]["conditions"][0]["type"] == "Provisioned"
            wait_until(lambda: timeline.bound_at["job"].keys() == {"before", "after"})
            wait_until(lambda: is_running(api.get(pod)))
