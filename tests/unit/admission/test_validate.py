"""The denials and warnings that /validate returns."""

import pytest

from sandbox.manifests import (
    build_cronjob,
    build_deployment,
    build_job,
    build_namespace,
    build_pod,
    build_pod_template,
    build_provisioning_request,
    build_replicaset,
    build_statefulset,
)
from tests.kinds.manifests import build_jobset, build_replicated_job
from tests.support.reviews import WebhookClient, build_failing_lister, build_review, with_uid
from webhook.admission.lister import LookupFailedError

WORKLOADS = [build_job, build_cronjob, build_deployment, build_replicaset, build_statefulset]
INVALID_VALUES = {
    "group": ["", "Upper", "a_b", "a" * 64],
    "group-size": ["0", "-1", "2.5", "all", "99999999999"],
    "min-members": ["lots", "0", "", " 2", "50%"],
    "wait-for-room": ["yes"],
    "gather-timeout": ["5"],
    "schedule-timeout": ["5 minutes"],
    "ready-timeout": ["-1m", "0s"],
    "requeue-backoff": ["1w", "never"],
    "time-limit": ["Never", "0d", "d", "3 days", "36501d"],
    "on-time-limit": ["", "Fail", "kill"],
    "requeue-limit": ["-1", "none"],
    "provisioning-class": ["Not A Class"],
    "provisioning-timeout": ["soon"],
    "ignore": ["maybe"],
}
VALID_SETTINGS = {
    "group": "ring",
    "group-size": 4,
    "min-members": "all",
    "wait-for-room": False,
    "gather-timeout": "500ms",
    "schedule-timeout": "1h",
    "ready-timeout": "1h30m",
    "time-limit": "1d12h",
    "recovery-timeout": "never",
    "requeue-backoff": "1.5s",
    "requeue-limit": 0,
    "provisioning-class": "check-capacity.autoscaling.x-k8s.io",
}
INVALID_QUORUM = {"min-members": "lots"}
webhook = WebhookClient()


@pytest.mark.parametrize(
    ("key", "value"), [(key, value) for key in INVALID_VALUES for value in INVALID_VALUES[key]]
)
def test_invalid_value_denial_names_key_and_value(key, value):
    response = webhook.create(build_job(settings={key: value}))
    assert not response.allowed
    assert f"muster.dev/{key} is {value!r}, but must be" in response.message


@pytest.mark.parametrize("build", [*WORKLOADS, build_pod])
@pytest.mark.parametrize("location", ["labels", "annotations", "pod_labels", "pod_annotations"])
def test_invalid_value_is_denied_in_every_location(build, location):
    assert not webhook.create(build(**{location: {"muster.dev/min-members": "lots"}})).allowed


@pytest.mark.parametrize(
    "labels",
    [
        {"muster.dev/group": "ring", "muster.dev/group-size": "0"},
        {"muster.dev/group": "ring", "muster.dev/group-size": "four"},
        {"muster.dev/group": "My_Ring", "muster.dev/group-size": "4"},
    ],
)
def test_mutation_does_not_hide_invalid_pod_label(labels):
    assert not webhook.create(build_pod(labels=labels)).allowed


def test_namespace_and_job_template_are_validated():
    nightly = build_cronjob()
    nightly["spec"]["jobTemplate"]["metadata"] = {"labels": {"muster.dev/min-members": "lots"}}
    assert not webhook.validate_object(nightly).allowed
    assert not webhook.validate_object(build_namespace("team", settings=INVALID_QUORUM)).allowed


def test_job_template_of_a_jobset_is_validated():
    jobset = build_jobset(build_replicated_job("a", annotations={"muster.dev/time-limit": "soon"}))
    assert "time-limit is 'soon'" in webhook.validate_object(jobset).message


def test_denial_lists_every_invalid_value():
    message = webhook.validate_object(
        build_job(settings=INVALID_QUORUM, pod_settings={"ready-timeout": "x"})
    ).message
    assert "min-members" in message
    assert "ready-timeout" in message


@pytest.mark.parametrize("build", [*WORKLOADS, build_pod])
@pytest.mark.parametrize("settings", [{}, VALID_SETTINGS], ids=["none", "all"])
def test_valid_settings_are_allowed_without_warnings(build, settings):
    response = webhook.create(build(settings=settings))
    assert (response.allowed, response.warnings, response.patch) == (True, [], [])


@pytest.mark.parametrize("build", WORKLOADS)
def test_quorum_above_size_is_denied(build):
    assert webhook.validate_object(build("w", 4, settings={"min-members": 4})).allowed
    assert (
        "5, above the group's size of 4"
        in webhook.validate_object(build("w", 4, settings={"min-members": 5})).message
    )


@pytest.mark.parametrize("build", [build_job, build_pod])
@pytest.mark.parametrize(("quorum", "allowed"), [(4, True), (5, False)])
def test_named_group_quorum_is_checked_against_its_size(build, quorum, allowed):
    assert webhook.create(build(settings=VALID_SETTINGS | {"min-members": quorum})).allowed == allowed


def test_zero_replica_workload_allows_any_quorum():
    assert webhook.validate_object(build_deployment("w", 0, settings={"min-members": 5})).allowed


def test_controller_owned_object_is_not_denied():
    child = with_uid(build_replicaset("w", 1, settings={"min-members": 4}), with_uid(build_deployment()))
    assert webhook.validate_object(child).allowed


@pytest.mark.parametrize(
    ("typo", "suggestion"),
    [("min-member", "min-members"), ("minMembers", "min-members"), ("groupsize", "group-size")],
)
def test_unknown_key_warning_suggests_closest_key(typo, suggestion):
    response = webhook.create(build_job(settings={typo: 2}))
    assert response.allowed
    assert response.warnings == [
        f"muster.dev/{typo} is not a muster setting; did you mean muster.dev/{suggestion}?"
    ]


@pytest.mark.parametrize(
    ("obj", "expected_text"),
    [
        (build_job(settings={"schedule-timeout": "2h"}), "maximum of 1h"),
        (build_namespace("team", settings={"group": "ring"}), "no effect on a namespace"),
        (build_pod(settings={"group-size": 4}), "no effect without muster.dev/group"),
        (build_pod(labels={"muster.dev/group-size": "4"}), "no effect without muster.dev/group"),
        (build_job("w", 2, labels={"muster.dev/min-members": "1"}, settings={"min-members": 2}), "differs"),
    ],
    ids=["above-maximum", "namespace-group", "size-annotation", "size-label", "label-and-annotation"],
)
def test_ineffective_setting_causes_a_warning(obj, expected_text):
    response = webhook.validate_object(obj)
    assert response.allowed
    assert expected_text in " ".join(response.warnings)


@pytest.mark.parametrize(
    ("old", "new", "allowed"),
    [
        (build_job(settings=INVALID_QUORUM), build_job(settings=INVALID_QUORUM, labels={"a": "b"}), True),
        (
            build_job(settings=INVALID_QUORUM),
            build_job(settings=INVALID_QUORUM | {"ready-timeout": "1m"}),
            True,
        ),
        (build_job(settings=INVALID_QUORUM), build_job(), True),
        (build_job(settings=INVALID_QUORUM), None, True),
        (
            build_deployment("w", 4, settings={"min-members": 4}),
            build_deployment("w", 2, settings={"min-members": 4}),
            True,
        ),
        (build_job(), build_job(settings=INVALID_QUORUM), False),
        (build_job(settings=INVALID_QUORUM), build_job(settings={"min-members": "more"}), False),
        (build_deployment("w", 2), build_deployment("w", 2, settings={"min-members": 4}), False),
    ],
    ids=[
        "label",
        "other-setting",
        "repair",
        "delete",
        "scale-down",
        "new-error",
        "other-error",
        "new-quorum",
    ],
)
def test_update_is_denied_only_for_new_errors(old, new, allowed):
    assert webhook.validate_object(new, operation="UPDATE" if new else "DELETE", old=old).allowed == allowed


def test_exempt_namespace_is_not_validated():
    assert webhook.validate_object(build_job(settings=INVALID_QUORUM), namespace="kube-system").allowed


@pytest.mark.parametrize("version", ["v1", "v1beta1"])
def test_denial_lists_every_missing_template(version):
    terminating = build_pod_template("terminating", namespace="team")
    terminating["metadata"]["deletionTimestamp"] = "2027-01-01T00:00:00Z"
    client = WebhookClient(
        build_pod_template("existing", namespace="team"),
        build_pod_template("other-namespace", namespace="other"),
        terminating,
    )
    assert client.validate_object(build_provisioning_request("r", ["existing"], version=version)).allowed
    template_names = ["existing", "other-namespace", "terminating", "absent", "absent"]
    response = client.validate_object(build_provisioning_request("r", template_names, version=version))
    assert not response.allowed
    assert response.message == (
        'PodTemplates "other-namespace", "terminating", "absent" not found in namespace "team": '
        "create them first"
    )


def test_missing_template_only_warns_in_dry_run():
    response = webhook.validate_object(build_provisioning_request("r", ["absent"]), dryRun=True)
    assert response.allowed
    assert '"absent"' in response.warnings[0]


def test_provisioning_request_allows_update_and_delete():
    request = build_provisioning_request("r", ["absent"])
    assert webhook.validate_object(request, operation="UPDATE", old=request).allowed
    assert webhook.validate_object(None, operation="DELETE", old=request).allowed


@pytest.mark.parametrize(("error", "status"), [(LookupFailedError("timed out"), 503), (KeyError(), 500)])
def test_lookup_failure_returns_5xx_instead_of_denial(error, status):
    http_response = WebhookClient(lister=build_failing_lister(error)).post_review(
        "/validate", build_review(build_provisioning_request("r", ["t"]))
    )
    assert http_response.status_code == status
    assert "not found" not in http_response.text


def test_unreachable_quorum_is_capped_with_a_warning():
    response = webhook.validate_object(build_statefulset(replicas=3, settings={"min-members": 2}))
    assert response.allowed
    assert "is capped at 1" in response.warnings[0]


def test_ignored_workload_is_not_validated():
    assert webhook.validate_object(build_job(settings=INVALID_QUORUM | {"ignore": True})).allowed
