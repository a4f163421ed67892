"""`kubectl muster`, as a user with the edit role in one namespace, and as an administrator."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from sandbox import binaries, manifests
from sandbox.api import wait_until
from sandbox.manifests import GPU
from sandbox.namespace import is_bound
from sandbox.process import Process
from tests.cluster.gangs import build_member_pod, set_gang_active, set_gpu_limit, start_unqueued_job
from tests.cluster.limited import (
    assert_no_retry_used,
    assert_stays_inactive,
    create_workload,
    patch_settings,
    wait_for_running_pods,
)
from tests.kinds.manifests import build_leaderworkerset
from tests.kinds.submit import submit_workload
from webhook.cli import main

MIN_MEMBERS_ALL = {"min-members": "all"}


class User:
    def __init__(self, kubeconfig):
        self.kubeconfig = kubeconfig

    def run_command(self, *arguments):
        environment = {"KUBECONFIG": str(self.kubeconfig)}
        return CliRunner().invoke(main, arguments, env=environment, catch_exceptions=False)

    def get_output(self, *arguments):
        result = self.run_command(*arguments)
        assert result.exit_code == 0, result.output
        return result.stdout

    def get_error(self, *arguments):
        result = self.run_command(*arguments)
        assert result.exit_code == 1, result.output
        return result.stderr

    def list_queue(self, *flags):
        rows = json.loads(self.get_output("queue", "-o", "json", *flags))
        return [(row["workload"], row["phase"]) for row in rows]

    def wait_for_queue(self, *expected):
        wait_until(self.list_queue, predicate=lambda rows: rows == list(expected))


@pytest.fixture
def create_user(namespace, control_plane):
    def create_user_with_role(role):
        namespace.create(manifests.build_object("v1", "ServiceAccount", role))
        account = f"--serviceaccount={namespace.name}:{role}"
        namespace.run_kubectl("create", "rolebinding", role, f"--clusterrole={role}", account)
        path = control_plane.write_kubeconfig(
            f"{namespace.name}-{role}", control_plane.create_token(namespace.name, role)
        )
        config = json.loads(path.read_text())
        config["contexts"][0]["context"]["namespace"] = namespace.name
        path.write_text(json.dumps(config))
        user = User(path)
        wait_until(lambda: user.run_command("queue").exit_code == 0)
        return user

    return create_user_with_role


@pytest.fixture
def editor(create_user):
    return create_user("edit")


def submit_jobs(namespace, *job_names):
    """Add a node with 4 GPUs. The first Job runs on 3, and the others are queued for all 4."""
    namespace.add_nodes(gpus=4, labels={"rack": namespace.name})
    first = namespace.create(
        manifests.build_job(job_names[0], 3, gpus=1, settings=MIN_MEMBERS_ALL | {"time-limit": "1h"})
    )
    namespace.wait_for_phase(first, "Running")
    return [
        first,
        *(
            namespace.create(manifests.build_job(name, 2, gpus=2, settings=MIN_MEMBERS_ALL))
            for name in job_names[1:]
        ),
    ]


def test_editor_can_list_explain_hold_and_resume(namespace, editor):
    running, first, second = submit_jobs(namespace, "running", "first", "second")
    expected_queue = [("job/running", "Running"), ("job/first", "Queued"), ("job/second", "Queued")]
    editor.wait_for_queue(*expected_queue)
    table = wait_until(lambda: editor.get_output("queue"), predicate=lambda text: " in 59m" in text)
    assert f"4 {GPU}" in table
    assert "\x1b" not in table
    (explanation,) = json.loads(editor.get_output("explain", "job/second", "-o", "json"))
    assert [row["workload"] for row in explanation["ahead"] + explanation["running"]] == [
        "job/first",
        "job/running",
    ]
    pod = namespace.list_pods(second)[0]["metadata"]["name"]
    assert "kubectl muster hold job/second" in editor.get_output("explain", f"pod/{pod}")
    assert "is a part of job/second" in editor.get_error("hold", f"pod/{pod}")

    assert editor.get_output("hold", "job/first") == "job/first held\n"
    editor.wait_for_queue(("job/running", "Running"), ("job/second", "Queued"), ("job/first", "Held"))
    assert "kubectl muster resume job/first" in editor.get_output("explain", "job/first")
    assert editor.get_output("resume", "job/first") == "job/first resumed\n"
    editor.wait_for_queue(*expected_queue)

    assert "running pods are not affected" in editor.get_output("hold", "job/running")
    namespace.finish_pods(running)
    namespace.wait_for_phase(first, "Running")
    editor.wait_for_queue(("job/first", "Running"), ("job/second", "Queued"))
    assert editor.list_queue("--all")[-1] == ("job/running", "Succeeded")
    assert "has finished" in editor.get_error("hold", "job/running")


def test_bare_pods_and_deployments_are_held_and_resumed(namespace, editor):
    for name in ("a", "b"):
        namespace.create(manifests.build_pod(name, gpus=1, settings={"group": "ring", "group-size": 2}))
    namespace.create(manifests.build_deployment("web", 2, gpus=1, settings=MIN_MEMBERS_ALL))
    editor.wait_for_queue(("gang/ring", "Queued"), ("deployment/web", "Queued"))

    assert editor.get_output("hold", "pod/a", "deploy/web") == "pod/a held\npod/b held\ndeployment/web held\n"
    editor.wait_for_queue(("gang/ring", "Held"), ("deployment/web", "Held"))
    namespace.add_nodes(gpus=4)
    editor.get_output("resume", "gang/ring", "deployment.apps/web")
    editor.wait_for_queue(("gang/ring", "Running"), ("deployment/web", "Running"))


def test_resume_clears_a_hold_from_the_pod_template(namespace, editor):
    namespace.add_nodes(gpus=1)
    namespace.create(manifests.build_job("train", gpus=1, pod_settings={"hold": True}))
    editor.wait_for_queue(("job/train", "Held"))
    assert "from its template" in editor.get_output("resume", "job/train")
    editor.wait_for_queue(("job/train", "Running"))


def test_editor_restarts_an_expired_job_at_the_back(namespace, editor):
    namespace.add_nodes(gpus=2)
    job = create_workload(namespace, "gang", {"time-limit": "1s"})
    assert_stays_inactive(namespace, job, 0)
    assert "kubectl muster resume job/gang" in editor.get_output("explain", "job/gang")
    blocker = start_unqueued_job(namespace, 2)
    later_job = namespace.create(manifests.build_job("later", gpus=2))
    namespace.wait_for_phase(later_job, "Queued")

    resumed_at = time.time()
    assert "back of the queue" in editor.get_output("resume", "job/gang")
    editor.wait_for_queue(("job/blocker", "Running"), ("job/later", "Queued"), ("job/gang", "Queued"))
    row = json.loads(editor.get_output("queue", "-o", "json"))[-1]
    assert row["waitSeconds"] <= time.time() - resumed_at
    namespace.finish_pods(blocker)
    wait_for_running_pods(namespace, later_job)
    namespace.finish_pods(later_job)

    # The annotation remains, and must not undo the next expiry.
    namespace.wait_for_gang(job, lambda gang: not gang["spec"]["active"], phase="Inactive")
    assert_stays_inactive(namespace, job, 1)
    assert_no_retry_used(namespace, job)


def test_editor_restarts_every_kind_of_inactive_workload(namespace, editor):
    namespace.add_nodes(gpus=10)
    # The edit role includes a custom kind only if its operator installs an aggregated role.
    namespace.run_kubectl("create", "role", "lws", "--verb=patch", "--resource=leaderworkersets")
    namespace.run_kubectl(
        "create", "rolebinding", "lws", "--role=lws", f"--serviceaccount={namespace.name}:edit"
    )
    settings = {"time-limit": "1s"}
    workloads = [create_workload(namespace, kind, settings) for kind in ("single", "array", "deployment")]
    lws = build_leaderworkerset(1, replicas=2, annotations={"muster.dev/time-limit": "1s"})
    set_gpu_limit(lws["spec"]["leaderWorkerTemplate"]["workerTemplate"])
    workloads.append(submit_workload(namespace, lws)[0])
    for _ in range(2):
        namespace.create(build_member_pod("ring", 2, {"hold": True}))
    set_gang_active(namespace, namespace.wait_for_phase("ring", "Queued"), False)
    wait_until(editor.list_queue, predicate=lambda rows: [phase for _, phase in rows] == ["Inactive"] * 6)
    namespace.wait_for_pods(None, 0, is_bound)

    for workload in workloads:
        patch_settings(namespace, workload, {"time-limit": "1h"})
    targets = [f"{workload['kind']}/{workload['metadata']['name']}" for workload in workloads]
    editor.get_output("resume", *targets, "gang/ring")
    wait_until(editor.list_queue, predicate=lambda rows: [phase for _, phase in rows] == ["Running"] * 6)


def test_api_errors_are_reported_in_one_line(namespace, editor, create_user, control_plane):
    namespace.wait_for_gang(namespace.create(manifests.build_job("train", gpus=1)), phase="Queued")
    scope, unauthenticated_user = (
        f'in the namespace "{namespace.name}"',
        User(control_plane.write_kubeconfig("unauthenticated", "expired")),
    )
    for user, arguments, expected in [
        (editor, ["nodes"], "you are not allowed to list nodes"),
        (editor, ["queue", "-A"], "you are not allowed to list gangs in all namespaces"),
        (editor, ["-n", "default", "queue"], 'you are not allowed to list gangs in the namespace "default"'),
        (editor, ["explain", "job/absent"], f"job/absent {scope} does not exist"),
        (editor, ["hold", "widget/a"], f"no Gang matches widget/a {scope}"),
        (create_user("view"), ["hold", "job/train"], f"you are not allowed to patch job/train {scope}"),
        (unauthenticated_user, ["queue"], "the API server does not accept your credentials; log in again"),
    ]:
        assert user.get_error(*arguments) == f"Error: {expected}\n"


def test_nodes_shows_a_reservation_via_the_kubectl_plugin(namespace, control_plane):
    _, queued = submit_jobs(namespace, "running", "queued")
    namespace.wait_for_gang(queued, lambda gang: gang.get("status", {}).get("reservedNodes"))
    command = [binaries.get_program_path("kubectl"), "muster", "nodes", "--level=rack", f"--resource={GPU}"]
    environment = {"PATH": str(Path(sys.executable).parent), "KUBECONFIG": str(control_plane.kubeconfig)}
    output = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout

    domain, node = [" ".join(line.split()) for line in output.splitlines() if namespace.name in line]
    assert domain == f"{namespace.name} 0/4"
    assert node.endswith(
        f"###r 0/4 {namespace.name}/job/running (3); reserved for {namespace.name}/job/queued"
    )
    assert "no node has the label 'rak'" in User(control_plane.kubeconfig).get_error("nodes", "--level=rak")


def test_nodes_counts_devices_by_resource_claim(namespace, control_plane):
    api, name = "resource.k8s.io/v1", namespace.name
    node = namespace.add_nodes()[0]["metadata"]["name"]
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    devices = [{"name": f"gpu-{index}"} for index in range(4)]
    slice_spec = {"driver": f"{name}.example.com", "nodeName": node, "pool": pool, "devices": devices}
    selector = {"cel": {"expression": f"device.driver == '{name}.example.com'"}}
    request = {"devices": {"requests": [{"name": "gpus", "exactly": {"deviceClassName": name, "count": 3}}]}}
    cluster_scoped = [
        namespace.create(manifests.build_object(api, "ResourceSlice", name, spec=slice_spec)),
        namespace.create(manifests.build_object(api, "DeviceClass", name, spec={"selectors": [selector]})),
    ]
    try:
        namespace.create(manifests.build_object(api, "ResourceClaimTemplate", "gpus", spec={"spec": request}))
        claims = {"resourceClaims": [{"name": "gpus", "resourceClaimTemplateName": "gpus"}]}
        namespace.wait_for_phase(namespace.create(manifests.build_job("train", pod_spec=claims)), "Running")
        rows = json.loads(User(control_plane.kubeconfig).get_output("nodes", "-o", "json"))
    finally:
        for manifest in cluster_scoped:
            namespace.api.delete(manifest)
    assert [(row["used"], row["free"]) for row in rows if row["node"] == node] == [(3, 1)]


def test_watch_prints_phases_until_success(namespace, editor, tmp_path):
    job = namespace.create(manifests.build_job("train", gpus=1))
    environment = os.environ | {"KUBECONFIG": str(editor.kubeconfig)}
    watch = Process([sys.executable, "-m", "webhook", "queue", "--watch"], tmp_path / "out", environment)
    try:
        for phase, step in (
            ("Queued", lambda: namespace.add_nodes(gpus=1)),
            ("Running", lambda: namespace.finish_pods(job)),
            ("Succeeded", watch.check_running),
        ):
            wait_until(watch.log.read_text, predicate=lambda text, phase=phase: phase in text)
            step()
    finally:
        watch.kill()
    assert watch.log.read_text().count("WORKLOAD") == 1
