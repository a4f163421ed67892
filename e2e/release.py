"""muster's Helm release on the cluster."""

import json
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any

from e2e.cluster import Cluster
from e2e.gang import CONTAINER_TIMEOUT_SECONDS
from sandbox import manifests
from sandbox.api import wait_until
from sandbox.install import CHART, NAME, NAMESPACE
from sandbox.namespace import GROUP_LABEL


class HelmRelease:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self.api = cluster, cluster.api.with_namespace(NAMESPACE)

    def run_helm(self, *arguments: object, **options: Any) -> CompletedProcess[str]:
        return self._cluster.run_helm(*arguments, f"--namespace={NAMESPACE}", timeout=330, **options)

    def is_installed(self) -> bool:
        return self.run_helm("status", NAME, check=False).returncode == 0

    def install_release(self, *flags: str, chart: Path = CHART) -> None:
        self.run_helm("install", NAME, chart, "--wait", *flags)
        # Helm does not wait for kube-proxy, or for the API server to load the CA bundle.
        probe_pod = manifests.build_pod(namespace="probe")
        wait_until(
            lambda: self.api.create(probe_pod, dry_run=True)["metadata"].get("labels", {}).get(GROUP_LABEL),
            description="the webhook to mutate a pod",
        )

    def upgrade_release(self, *flags: str) -> None:
        """Run `helm upgrade` with `flags`, and wait until the old replicas have terminated."""
        old_names = self.list_replica_names()
        self.run_helm("upgrade", NAME, CHART, "--wait", *flags)
        wait_until(
            lambda: not old_names & self.list_replica_names(),
            CONTAINER_TIMEOUT_SECONDS,
            description="the old replicas to terminate",
            interval=0.5,
        )

    def uninstall_release(self) -> None:
        self.run_helm("uninstall", NAME)
        wait_until(
            lambda: not self.list_replica_names(),
            CONTAINER_TIMEOUT_SECONDS,
            description="the replicas to terminate",
            interval=0.5,
        )

    def list_replica_names(self) -> set[str]:
        pods = self.api.list("Pod", labels="app.kubernetes.io/component=server")
        return {pod["metadata"]["name"] for pod in pods}

    def get_policy(self) -> dict[str, Any]:
        (container,) = self.api.get("Deployment", NAME)["spec"]["template"]["spec"]["containers"]
        return json.loads(
            next(variable["value"] for variable in container["env"] if variable["name"] == "MUSTER_POLICY")
        )
