"""A control plane on the hub, and two nodes with containerd, a kubelet and kube-proxy condition."""

import contextlib
import shutil
from collections.abc import Iterator

from e2e import artifacts
from sandbox.api import wait_until
from sandbox.binaries import ROOT
from sandbox.controlplane import ControlPlane
from sandbox.manifests import GPU
from sandbox.process import Process

NODE_NAMES = ("node-1", "node-2")
GPUS_PER_NODE = 2
LOG_DIRECTORY = artifacts.E2E_CACHE / "logs"
_SCRIPT_DIRECTORY = ROOT / "e2e"


class Cluster(ControlPlane):
    """A control plane for real nodes. Its addresses must match the routes in `hub.sh` and `node.sh`."""

    host = "10.77.0.254"

    def _choose_service_range(self, stack: contextlib.ExitStack) -> str:
        return "10.78.0.0/24"

    def _get_node_flags(self, program: str) -> list[str]:
        return {
            "kube-apiserver": ["--kubelet-preferred-address-types=InternalIP"],
            "kube-controller-manager": [
                f"--root-ca-file={self.ca_file}",
                f"--service-account-private-key-file={self.directory}/service-account.key",
                "--flex-volume-plugin-dir=/run/volume-plugins",
            ],
        }[program]

    def add_nodes(self) -> None:
        for number, name in enumerate(NODE_NAMES, 1):
            arguments = [
                number,
                len(NODE_NAMES),
                self.kubeconfig,
                artifacts.IMAGE_DIRECTORY,
                artifacts.NODE_PREFIX / "lib/cni",
            ]
            self._start_script(name, "isolate.sh", name, "sh", _SCRIPT_DIRECTORY / "node.sh", *arguments)
        for name in NODE_NAMES:
            self._wait_for_node(name)
            # An extended resource needs no device plugin.
            self.api.patch_status("Node", {"capacity": {GPU: str(GPUS_PER_NODE)}}, name)
        # The API server dials the webhook's cluster IP. kube-proxy requires the name of an existing node.
        self._start_script("kube-proxy", "kube-proxy.sh", NODE_NAMES[0], self.kubeconfig)
        wait_until(
            lambda: all(GPU in node["status"].get("allocatable", {}) for node in self.api.list("Node")), 60
        )

    def _wait_for_node(self, name: str) -> None:
        def is_ready() -> bool:
            self.processes[name].check_running()
            node = self.api.get("Node", name)
            conditions = {
                condition["type"]: condition["status"] for condition in node["status"].get("conditions", [])
            }
            return conditions.get("Ready") == "True" and not node["spec"].get("taints")

        wait_until(is_ready, 300, description=f"{name} to be ready", interval=0.5)

    def _start_script(self, name: str, script: str, *arguments: object) -> None:
        self.processes[name] = Process(
            ["sh", _SCRIPT_DIRECTORY / script, *arguments], self.directory / f"{name}.log"
        )


@contextlib.contextmanager
def start_cluster() -> Iterator[Cluster]:
    """Yield a cluster with ready nodes. On exit, copy its components' logs to `LOG_DIRECTORY`."""
    with Cluster() as cluster:
        try:
            cluster.add_nodes()
            yield cluster
        finally:
            LOG_DIRECTORY.mkdir(exist_ok=True)
            for log in cluster.directory.glob("*.log"):
                shutil.copy(log, LOG_DIRECTORY)
