"""The denials and warnings about `on-time-limit` and `podFailurePolicy`."""

import pytest

from sandbox.manifests import (
    build_cronjob,
    build_deployment,
    build_job,
    build_namespace,
    build_pod,
    build_replicaset,
    build_statefulset,
)
from tests.kinds import manifests
from tests.kinds.cases import CASES
from tests.kinds.children import build_object_tree, with_metadata
from tests.support.reviews import WebhookClient, build_failing_lister
from webhook.admission.lister import LookupFailedError

ACTION_KEY = "muster.dev/on-time-limit"
FAIL = {"on-time-limit": "fail"}
FAIL_ON_ERROR = {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [0]}}
IGNORE_DISRUPTION = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}
RISKY_SPEC = {"podFailurePolicy": {"rules": [FAIL_ON_ERROR]}}
WORKLOADS = {name: case.manifest for name, case in CASES.items()} | {
    "pod": build_pod(gpus=1),
    "job": build_job(),
    "cronjob": build_cronjob(),
    "namespace": build_namespace("team"),
    "deployment": build_deployment(gpus=1),
    "replicaset": build_replicaset(gpus=1),
    "statefulset": build_statefulset(gpus=1),
    "cpu-deployment": build_deployment(),
    "cpu-deployment-gang": build_deployment("web", 2, settings={"min-members": "all"}),
    "unqueued-deployment": build_deployment(gpus=1, settings={"queue": False}),
    "rayjob-without-shutdown": manifests.build_rayjob(),
    "rayjob-with-selector": manifests.build_rayjob(shutdownAfterJobFinishes=True, clusterSelector={"a": "b"}),
    "simulation": manifests.build_simulation({"solver": 2}),
}
webhook = WebhookClient(policy={"kinds": [manifests.SIMULATION_KIND]})


def build_workload(name, action):
    return with_metadata(WORKLOADS[name], annotations={ACTION_KEY: action})


@pytest.mark.parametrize(
    "name", ["pod", "job", "cronjob", "namespace", "pytorch", "tensorflow", "xgboost", "jax", "rayjob"]
)
def test_fail_is_allowed_where_it_can_be_enforced(name):
    response = webhook.validate_object(build_workload(name, "fail"))
    assert (response.allowed, response.warnings) == (True, [])


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        *((name, "use suspend or requeue") for name in ("deployment", "replicaset", "statefulset", "lws")),
        *((name, "use suspend or requeue") for name in ("jobset", "trainjob", "mpi", "simulation")),
        *((name, "use suspend or requeue") for name in ("ray", "rayservice")),
        ("rayjob-without-shutdown", "shutdownAfterJobFinishes"),
        ("rayjob-with-selector", "no clusterSelector"),
        ("spark", "remove the setting"),
        ("argo", "remove the setting"),
    ],
)
def test_fail_denial_names_the_kind_and_a_remedy(name, remedy):
    response = webhook.validate_object(build_workload(name, "fail"))
    assert not response.allowed
    assert f"cannot make this {WORKLOADS[name]['kind']} fail" in response.message
    assert remedy in response.message


@pytest.mark.parametrize(
    "obj",
    [
        pytest.param(build_deployment(labels={ACTION_KEY: "fail"}), id="label"),
        pytest.param(build_deployment(pod_settings=FAIL), id="pod template"),
        pytest.param(
            build_statefulset(settings={"on-time-limit": "suspend"}, pod_settings=FAIL), id="override"
        ),
        pytest.param(
            manifests.build_kubeflow_job("MPIJob", {"Worker": 2}, {"labels": {ACTION_KEY: "fail"}}), id="role"
        ),
        pytest.param(
            manifests.build_jobset(manifests.build_replicated_job("a", annotations={ACTION_KEY: "fail"})),
            id="Job template",
        ),
    ],
)
def test_fail_is_denied_in_every_location(obj):
    assert "cannot make this" in webhook.validate_object(obj).message


def test_inherited_or_ignored_fail_is_not_denied():
    client = WebhookClient(build_namespace("team", settings=FAIL), policy={"defaults": FAIL})
    assert client.validate_object(build_deployment(settings={"time-limit": "1h"})).allowed
    assert client.validate_object(build_deployment(settings=FAIL | {"ignore": True})).allowed


@pytest.mark.parametrize(
    ("old", "new", "allowed"),
    [
        pytest.param(build_deployment(), build_deployment(settings=FAIL), False, id="added"),
        pytest.param(build_deployment(settings=FAIL), build_deployment(), True, id="removed"),
        pytest.param(
            build_deployment(settings=FAIL),
            build_deployment(replicas=3, settings=FAIL | {"hold": True}),
            True,
            id="unrelated",
        ),
        pytest.param(
            build_workload("rayjob", "fail"),
            build_workload("rayjob-without-shutdown", "fail"),
            False,
            id="shutdown removed",
        ),
    ],
)
def test_update_is_denied_only_if_it_adds_the_error(old, new, allowed):
    assert webhook.validate_object(new, operation="UPDATE", old=old).allowed == allowed


@pytest.mark.parametrize(("name", "warning_count"), [("rayjob", 0), ("rayservice", 1), ("lws", 1)])
def test_copy_is_allowed_and_warns_if_its_parent_cannot_fail(name, warning_count):
    _, child, *_ = build_object_tree(build_workload(name, "fail"))
    response = webhook.validate_object(child)
    assert (response.allowed, len(response.warnings)) == (True, warning_count)


@pytest.mark.parametrize("action", ["suspend", "requeue"])
@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        ("pod", "fails at the limit; use a Job"),
        ("spark", "cannot suspend this SparkApplication"),
        ("argo", "cannot suspend this Workflow"),
        ("rayjob-without-shutdown", "cannot suspend this RayJob"),
        ("cpu-deployment", "replaced at once; set muster.dev/queue"),
        ("unqueued-deployment", "replaced at once; set muster.dev/queue"),
    ],
)
def test_inapplicable_action_warns_once(name, expected_text, action):
    obj = build_workload(name, action)
    response = webhook.validate_object(obj)
    [warning] = response.warnings
    assert response.allowed
    assert warning.startswith(f"{ACTION_KEY} is '{action}'")
    assert expected_text in warning
    assert webhook.validate_object(with_metadata(obj, {"a": "b"}), operation="UPDATE", old=obj).warnings == []


@pytest.mark.parametrize("action", ["suspend", "requeue"])
@pytest.mark.parametrize(
    "name",
    [
        *("job", "cronjob", "namespace", "deployment", "statefulset", "cpu-deployment-gang", "simulation"),
        *("jobset", "trainjob", "mpi", "lws", "lws-leader-ready", "ray", "rayjob", "rayservice"),
    ],
)
def test_applicable_action_gets_no_warning(name, action):
    response = webhook.validate_object(build_workload(name, action))
    assert (response.allowed, response.warnings) == (True, [])


def build_risky_cronjob():
    cronjob = build_cronjob(gpus=1)
    cronjob["spec"]["jobTemplate"]["spec"] |= RISKY_SPEC
    return cronjob


def build_risky_jobset():
    workers = manifests.build_replicated_job("workers", 1, 2)
    workers["template"]["spec"] |= RISKY_SPEC
    return manifests.build_jobset(workers)


@pytest.mark.parametrize(
    ("obj", "should_warn"),
    [
        pytest.param(build_job(gpus=1, spec=RISKY_SPEC), True, id="device"),
        pytest.param(build_job("w", 2, settings={"min-members": "all"}, spec=RISKY_SPEC), True, id="gang"),
        pytest.param(build_risky_cronjob(), True, id="CronJob"),
        pytest.param(build_risky_jobset(), True, id="JobSet"),
        pytest.param(build_job("w", 2, spec=RISKY_SPEC), False, id="no device"),
        pytest.param(build_job(gpus=1, settings={"queue": False}, spec=RISKY_SPEC), False, id="not queued"),
        pytest.param(build_job(gpus=1, pod_settings={"ignore": True}, spec=RISKY_SPEC), False, id="ignored"),
        pytest.param(build_job(gpus=1, scheduler="volcano", spec=RISKY_SPEC), False, id="gang scheduler"),
        pytest.param(
            build_job(gpus=1, spec={"podFailurePolicy": {"rules": [IGNORE_DISRUPTION, FAIL_ON_ERROR]}}),
            False,
            id="remedy applied",
        ),
    ],
)
def test_pod_failure_policy_warns_only_if_pods_queue(obj, should_warn):
    response = webhook.validate_object(obj)
    assert response.allowed
    assert ["action: Ignore" in warning for warning in response.warnings] == [True] * should_warn


@pytest.mark.parametrize("queue", [True, False])
def test_namespace_decides_whether_pods_queue(queue):
    client = WebhookClient(build_namespace("team", settings={"queue": queue}))
    assert bool(client.validate_object(build_job(gpus=not queue, spec=RISKY_SPEC)).warnings) == queue


def test_failed_namespace_lookup_does_not_fail_the_request():
    client = WebhookClient(lister=build_failing_lister(LookupFailedError("timed out")))
    response = client.validate_object(build_job(gpus=1, spec=RISKY_SPEC))
    assert (response.allowed, len(response.warnings)) == (True, 1)
