"""Uninstalling muster, or disabling it in a namespace, releases every workload that it blocks."""

import subprocess
import sys

import pytest

from sandbox import crds, manifests, tls
from sandbox.api import assert_consistently, wait_until
from sandbox.apiproxy import ApiProxy
from sandbox.install import CHART, NAME
from sandbox.namespace import get_muster_metadata, is_gated, is_running
from tests.cluster.gangs import ALL_MEMBERS

FOREIGN_GATE = "example.com/own"
RUNTIME_OBJECTS = [("Secret", f"{NAME}-tls"), ("Lease", NAME)]


class BlockedWorkloads:
    """One workload for each way that muster blocks work, plus a foreign gate and a user-suspended Job."""

    def __init__(self, namespace):
        self.namespace = namespace
        namespace.add_nodes()
        incomplete_group = {"group": "incomplete", "group-size": 3}
        self.gated_pod = namespace.create(manifests.build_pod(settings=incomplete_group))
        self.doubly_gated_pod = namespace.create(
            manifests.build_pod(settings=incomplete_group, gates=[FOREIGN_GATE])
        )
        self.single_pod_job = namespace.create(manifests.build_job("single", gpus=1))
        self.user_suspended_job = namespace.create(
            manifests.build_job("suspended", 2, suspend=True, settings=ALL_MEMBERS)
        )
        short_timeouts = ALL_MEMBERS | {
            "wait-for-room": False,
            "schedule-timeout": "1s",
            "requeue-backoff": "1h",
        }
        self.evicted_job = namespace.create(
            manifests.build_job("evicted", 2, gpus=1, settings=short_timeouts)
        )
        namespace.wait_for_phase(self.evicted_job, "Backoff")
        namespace.wait_for_pods(self.evicted_job, 0)
        provisioning_settings = ALL_MEMBERS | {"provisioning-class": "check-capacity.autoscaling.x-k8s.io"}
        self.provisioning_job = namespace.create(
            manifests.build_job("provisioning", 2, settings=provisioning_settings)
        )
        wait_until(lambda: namespace.api.list("ProvisioningRequest"), description="a ProvisioningRequest")
        assert namespace.api.get(self.evicted_job)["spec"]["suspend"]
        assert len(namespace.list_pods(predicate=is_gated)) == 5

    def assert_released(self):
        """Assert that muster's gates, suspensions and requests are removed, and foreign ones remain."""
        namespace = self.namespace
        evicted_job = namespace.api.get(self.evicted_job)
        assert not namespace.list_pods(predicate=is_gated)
        assert not evicted_job["spec"]["suspend"]
        assert "muster.dev/suspended-for" not in get_muster_metadata(evicted_job)
        assert namespace.api.list("ProvisioningRequest") + namespace.api.list("PodTemplate") == []
        assert namespace.api.get(self.user_suspended_job)["spec"]["suspend"]
        assert namespace.api.get(self.doubly_gated_pod)["spec"]["schedulingGates"] == [{"name": FOREIGN_GATE}]

    def assert_workloads_run(self):
        self.namespace.add_nodes(gpus=3)
        for workload, pod_count in [
            (self.gated_pod, 1),
            (self.single_pod_job, 1),
            (self.evicted_job, 2),
            (self.provisioning_job, 2),
        ]:
            self.namespace.wait_for_pods(workload, pod_count, is_running)
        self.assert_released()
        assert self.namespace.find_gang("incomplete")


@pytest.mark.parametrize(("server_state", "helm_version"), [("running", 4), ("down", 3)])
def test_helm_uninstall_releases_all_workloads(cluster_factory, muster_log, server_state, helm_version):
    cluster = cluster_factory()
    crds.install_crds(cluster.api, ["provisioningrequests.autoscaling.x-k8s.io"])
    muster = cluster.install_muster({"failurePolicy": "Fail"}, helm=helm_version)
    workloads = BlockedWorkloads(cluster.create_namespace())
    # Objects that muster has re-created must also be deleted with the release.
    for kind, name in RUNTIME_OBJECTS:
        muster.api.delete(kind, name)
    wait_until(
        lambda: all(muster.api.find_object(kind, name) for kind, name in RUNTIME_OBJECTS),
        description="the Secret and the Lease",
    )
    if server_state == "down":
        muster.wait_for_leader().kill()

    muster_log.expect_uninstall()
    log = muster.uninstall_release()

    assert "Traceback" not in log
    workloads.assert_released()
    assert [cluster.api.list(kind) for kind in tls.WEBHOOK_CONFIGURATION_KINDS] == [[], []]
    assert [(kind, name) for kind, name in RUNTIME_OBJECTS if muster.api.find_object(kind, name)] == []
    workloads.assert_workloads_run()
    assert muster.run_helm("install", NAME, CHART).returncode == 0


def test_disabling_a_namespace_releases_only_its_workloads(namespace):
    other_namespace = namespace.create_sibling(share_nodes=False)
    other_pod = other_namespace.create(manifests.build_pod(settings={"group": "incomplete", "group-size": 3}))
    workloads = BlockedWorkloads(namespace)

    namespace.api.patch(namespace.namespace_object, {"metadata": {"labels": {"muster.dev/enabled": None}}})

    # wait_until retries on AssertionError, so returning at all is success.
    wait_until(
        workloads.assert_released, predicate=lambda _: True, description="the workloads to be released"
    )
    workloads.assert_workloads_run()
    assert not get_muster_metadata(namespace.create(manifests.build_pod()))
    assert_consistently(lambda: is_gated(other_namespace.api.get(other_pod)), 0.5)


def test_list_failure_for_one_kind_does_not_block_uninstall(cluster_factory, tmp_path):
    cluster = cluster_factory(scheduler=False, controller_manager=False)
    gated_pod = cluster.api.create(manifests.build_pod(namespace="default", gates=["muster.dev/gang"]))
    with ApiProxy(cluster.control_plane) as proxy:
        kubeconfig = tmp_path / "kubeconfig"
        kubeconfig.write_text(
            cluster.control_plane.kubeconfig.read_text().replace(cluster.control_plane.url, proxy.url)
        )
        command = [sys.executable, "-m", "webhook", "uninstall", f"--kubeconfig={kubeconfig}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as uninstall:
            with proxy.fail_requests("/rayjobs"):
                wait_until(
                    lambda: not is_gated(cluster.api.get(gated_pod)) and proxy.list_requests("/rayjobs")
                )
                assert uninstall.poll() is None
            output, _ = uninstall.communicate(timeout=30)
    assert (uninstall.returncode, "RayJobs resumed: not finished" in output) == (0, True)
    assert "No webhook configuration is named muster" in output
