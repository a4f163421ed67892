"""An indexed Job of real processes, with one GPU each, that completes only if they all run at once."""

from pathlib import Path
from typing import Any

from e2e import artifacts, rank
from sandbox import manifests
from sandbox.api import Api, wait_until
from sandbox.contention import find_terminal_condition
from sandbox.namespace import GROUP_LABEL, is_gated

# Allows for starting or stopping containers on a busy machine.
CONTAINER_TIMEOUT_SECONDS = 180


class GangJob:
    def __init__(self, api: Api, name: str, size: int = 3, cpu: str = "10m", **options: Any) -> None:
        self._api, self.name, self.size = api, name, size
        selector = {"job-name": name, "batch.kubernetes.io/job-completion-index": "0"}
        service = {"selector": selector, "ports": [{"port": rank.PORT}], "publishNotReadyAddresses": True}
        stored_service = api.create(manifests.build_object("v1", "Service", name, spec=service))
        self._leader_ip = stored_service["spec"]["clusterIP"]
        job = manifests.build_job(name, size, gpus=1, cpu=cpu, settings={"min-members": "all"}, **options)
        job["spec"]["completionMode"] = "Indexed"
        job["spec"]["template"]["spec"]["containers"][0] |= {
            # The nodes cannot pull images, and muster's image includes Python.
            "image": f"muster:{artifacts.IMAGE_TAG}",
            "command": ["python3", "-c", Path(rank.__file__).read_text()],
            "env": [{"name": "LEADER", "value": self._leader_ip}, {"name": "SIZE", "value": str(size)}],
        }
        api.create(job)

    def list_pods(self) -> list[dict[str, Any]]:
        return self._api.list("Pod", labels=f"job-name={self.name}")

    def get_pod_uids(self) -> set[str]:
        return {pod["metadata"]["uid"] for pod in self.list_pods()}

    def is_fully_gated(self) -> bool:
        return [is_gated(pod) for pod in self.list_pods()] == [True] * self.size

    def wait_for_phase(self, phase: str) -> None:
        def get_status() -> dict[str, Any]:
            group_name = self.list_pods()[0]["metadata"]["labels"][GROUP_LABEL]
            return self._api.get("gangs.muster.dev", group_name).get("status", {})

        description = f"{self.name} to be {phase}"
        wait_until(
            get_status,
            CONTAINER_TIMEOUT_SECONDS,
            predicate=lambda status: status.get("phase") == phase,
            description=description,
            interval=0.5,
        )

    def wait_for_rendezvous(self) -> None:
        description = f"the ranks of {self.name} to rendezvous"
        wait_until(
            lambda: rank.query_leader(self._leader_ip, "count") == str(self.size),
            CONTAINER_TIMEOUT_SECONDS,
            description=description,
            interval=0.5,
        )
        self.wait_for_phase("Running")

    def run_to_completion(self) -> None:
        self.wait_for_rendezvous()
        assert rank.query_leader(self._leader_ip, "end") == "end"
        condition = wait_until(
            lambda: find_terminal_condition(self._api.get("Job", self.name)),
            CONTAINER_TIMEOUT_SECONDS,
            interval=0.5,
        )
        assert condition["type"] == "Complete", condition
