"""The chart on the oldest control plane that it accepts. The nodes are simulated."""

import pytest

from e2e.artifacts import OLDEST_PREFIX, OLDEST_VERSION
from sandbox import contention, manifests
from sandbox.api import wait_until
from sandbox.controlplane import ControlPlane
from sandbox.install import Installation
from sandbox.kubelet import FakeKubelet


@pytest.mark.parametrize("helm", [3, 4])
def test_install_queue_upgrade_and_uninstall(monkeypatch: pytest.MonkeyPatch, helm: int) -> None:
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(OLDEST_PREFIX / "bin"))
    with (
        ControlPlane() as control_plane,
        FakeKubelet(control_plane.api) as kubelet,
        Installation(control_plane, helm=helm) as muster,
    ):
        assert (
            control_plane.api.send_request("GET", "/version")
            .json()["gitVersion"]
            .startswith(f"v{OLDEST_VERSION}.")
        )
        contention.add_nodes(kubelet)
        api = control_plane.api.with_namespace("team")
        api.create(manifests.build_namespace("team"))
        for name in contention.JOB_NAMES[:3]:
            api.create(contention.build_contending_job(name))
        wait_until(
            lambda: [gang.get("status", {}).get("phase") for gang in api.list("Gang")] == ["Succeeded"] * 3,
            90,
        )
        muster.upgrade_release({"order": "fair"}, restart=False)
        muster.wait_for_webhook()
        assert "Traceback" not in muster.read_logs()
        assert "Webhook configurations removed" in muster.uninstall_release()
