"""Denials and warnings from the validating webhook, as the API server returns them."""

import json

import pytest

from sandbox import manifests
from sandbox.api import ApiError

parametrize_api_version = pytest.mark.parametrize("version", ["v1", "v1beta1"])
WORKLOAD_BUILDERS = [
    manifests.build_job,
    manifests.build_cronjob,
    manifests.build_deployment,
    manifests.build_replicaset,
    manifests.build_statefulset,
]


def get_denial_message(call, *args, **options):
    with pytest.raises(ApiError, match=r"muster\.dev\" denied the request") as raised:
        call(*args, **options)
    return raised.value.message.partition("denied the request: ")[2]


@parametrize_api_version
def test_request_denial_lists_every_missing_template_once(namespace, version):
    namespace.create(manifests.build_pod_template("present"))
    request = manifests.build_provisioning_request(
        "r", ["head", "present", "worker", "head"], version=version
    )
    message = get_denial_message(namespace.create, request)
    assert [message.count(name) for name in ("head", "worker", "present")] == [1, 1, 0]
    assert "create them first" in message


@parametrize_api_version
def test_template_creation_and_deletion_take_effect_at_once(namespace, version):
    request = manifests.build_provisioning_request("r-", ["worker"], version=version)
    for _ in range(5):
        assert "worker" in get_denial_message(namespace.create, request)
        template = namespace.create(manifests.build_pod_template("worker"))
        namespace.create(request)
        namespace.api.delete(template)


def test_terminating_or_other_namespace_template_is_missing(namespace):
    namespace.create_sibling().create(manifests.build_pod_template("elsewhere"))
    terminating_template = manifests.build_pod_template("terminating")
    terminating_template["metadata"]["finalizers"] = ["example.com/hold"]
    namespace.api.delete(namespace.create(terminating_template))

    message = get_denial_message(
        namespace.create, manifests.build_provisioning_request("r", ["elsewhere", "terminating"])
    )
    namespace.api.patch(terminating_template, {"metadata": {"finalizers": None}})
    assert '"elsewhere", "terminating"' in message


def test_dry_run_of_template_and_request_passes_with_a_warning(namespace):
    items = [manifests.build_pod_template("worker"), manifests.build_provisioning_request("r", ["worker"])]
    list_manifest = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    dry_run = namespace.run_kubectl("apply", "--dry-run=server", "--filename=-", input=list_manifest)
    assert 'Warning: PodTemplate "worker"' in dry_run.stderr
    assert "Warning" not in namespace.run_kubectl("apply", "--filename=-", input=list_manifest).stderr


def test_request_without_its_template_can_be_updated_and_deleted(namespace):
    template = namespace.create(manifests.build_pod_template("worker"))
    request = namespace.create(manifests.build_provisioning_request("r", ["worker"]))
    namespace.api.delete(template)
    namespace.api.patch(request, {"metadata": {"labels": {"seen": "yes"}}})
    namespace.api.delete(request)
    assert not namespace.api.find_object(request)


def test_disabled_namespace_is_not_validated(namespace):
    disabled_namespace = namespace.create_sibling(enabled=False)
    assert disabled_namespace.create(manifests.build_provisioning_request("r", ["missing"]))
    assert disabled_namespace.create(manifests.build_job(settings={"min-members": "lots"}), dry_run=True)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("group-size", "0"),
        ("min-members", "lots"),
        ("min-members", "4"),
        ("gather-timeout", "5 minutes"),
        ("schedule-timeout", "-1s"),
        ("ready-timeout", "30"),
        ("time-limit", "1w"),
        ("on-time-limit", "kill"),
        ("wait-for-room", "maybe"),
        ("group", "Not_A_Name"),
    ],
)
def test_invalid_setting_is_denied_in_every_location(namespace, key, value):
    objects = [
        build_workload("w", 3, **{location: {key: value}})
        for build_workload in WORKLOAD_BUILDERS
        for location in ("settings", "pod_settings")
    ]
    for obj in [*objects, manifests.build_pod(settings={"group": "g", "group-size": 3, key: value})]:
        message = get_denial_message(namespace.create, obj)
        assert f"muster.dev/{key}" in message
        assert value in message


def test_fail_is_denied_on_a_kind_that_cannot_fail(namespace):
    settings = {"time-limit": "3d", "on-time-limit": "fail"}
    for build_workload in (manifests.build_job, manifests.build_cronjob, manifests.build_pod):
        assert namespace.create(build_workload(settings=settings), dry_run=True)
    for location in ("settings", "pod_settings"):
        message = get_denial_message(namespace.create, manifests.build_deployment(**{location: settings}))
        assert "cannot make this Deployment fail; use suspend or requeue" in message

    statefulset = namespace.create(manifests.build_statefulset(settings={"time-limit": "never"}))
    patch = {"spec": {"template": {"metadata": {"annotations": {"muster.dev/on-time-limit": "fail"}}}}}
    assert "StatefulSet" in get_denial_message(namespace.api.patch, statefulset, patch)


@pytest.mark.parametrize("gpus", [0, 1])
def test_pod_failure_policy_warns_on_a_job_that_queues(namespace, gpus):
    rule, warnings = {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [0]}}, []
    job = manifests.build_job(gpus=gpus, spec={"podFailurePolicy": {"rules": [rule]}})
    namespace.create(job, dry_run=True, warnings=warnings)
    assert ["DisruptionTarget" in warning for warning in warnings] == [True] * gpus


def test_kubectl_apply_shows_the_denial(namespace):
    job = json.dumps(manifests.build_job(labels={"muster.dev/min-members": "lots"}))
    result = namespace.run_kubectl("apply", "--filename=-", input=job, check=False)
    assert result.returncode == 1
    assert "muster.dev/min-members is 'lots'" in result.stderr


def test_update_that_adds_an_invalid_setting_is_denied(namespace):
    patch = {"metadata": {"annotations": {"muster.dev/ready-timeout": "never"}}}
    for obj in (
        namespace.create(manifests.build_job()),
        namespace.create(manifests.build_pod()),
        namespace.namespace_object,
    ):
        assert "ready-timeout" in get_denial_message(namespace.api.patch, obj, patch)


@pytest.mark.parametrize(
    ("typo", "suggestion"),
    [("min-member", "min-members"), ("groupsize", "group-size"), ("ignored", "ignore")],
)
def test_unknown_key_warning_suggests_the_nearest_key(namespace, typo, suggestion):
    for obj in (manifests.build_job(settings={typo: 2}), manifests.build_pod(settings={typo: 2})):
        warnings = []
        namespace.create(obj, dry_run=True, warnings=warnings)
        [warning] = warnings
        assert f"did you mean muster.dev/{suggestion}?" in warning


def test_valid_settings_get_no_warning(namespace):
    settings, warnings = {"min-members": "all", "ready-timeout": "1h30m", "wait-for-room": False}, []
    for build_workload in WORKLOAD_BUILDERS:
        options = {"policy": "Parallel"} if build_workload is manifests.build_statefulset else {}
        namespace.create(
            build_workload("w", 3, settings=settings, **options), dry_run=True, warnings=warnings
        )
    namespace.create(manifests.build_pod(), dry_run=True, warnings=warnings)
    assert warnings == []


def test_object_with_an_existing_invalid_setting_still_works(namespace):
    sibling, settings = namespace.create_sibling(enabled=False), {"min-members": "lots"}
    deployment = sibling.create(
        manifests.build_deployment("web", 1, settings=settings, pod_settings=settings)
    )
    pod = sibling.create(manifests.build_pod(settings=settings))
    sibling.api.patch(sibling.namespace_object, {"metadata": {"labels": {"muster.dev/enabled": "true"}}})

    sibling.api.patch(deployment, {"spec": {"replicas": 2}})
    sibling.wait_for_gang(deployment, pods=2)
    sibling.run_kubectl("rollout", "restart", "deployment/web")
    sibling.wait_for_pods(deployment, 3)
    for obj in (deployment, pod):
        sibling.api.patch(obj, {"metadata": {"labels": {"seen": "yes"}}})
        sibling.api.delete(obj)
        assert not sibling.api.find_object(obj)


def test_workload_can_be_scaled_below_its_quorum(namespace):
    deployment = namespace.create(manifests.build_deployment("web", 3, settings={"min-members": 3}))
    namespace.wait_for_gang(deployment, pods=3)
    namespace.api.patch(deployment, {"spec": {"replicas": 2}})
    scaled_gang = namespace.wait_for_gang(deployment, lambda gang: gang["spec"]["size"] == 2)
    assert scaled_gang["spec"]["minMembers"] == 2
