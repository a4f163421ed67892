"""Manifest mistakes that `muster review` reports, and the exit codes with and without `--strict`."""

import json

import pytest
import yaml
from click.testing import CliRunner

from sandbox.manifests import (
    build_cronjob,
    build_job,
    build_namespace,
    build_object,
    build_pod,
    build_statefulset,
)
from webhook.cli import main

ALL = {"min-members": "all"}


def run_review(obj, *flags):
    return CliRunner().invoke(
        main, ["review", "-", *flags], input=yaml.safe_dump(obj), catch_exceptions=False
    )


def build_team_namespace(**metadata):
    return build_namespace("team", enabled=False, **metadata)


WARNING_CASES = {
    "other-tld": (
        build_job(annotations={"muster.io/min-members": "all"}),
        "did you mean muster.dev/min-members?",
    ),
    "no-tld": (build_job(pod_labels={"muster/group": "ring"}), "did you mean muster.dev/group?"),
    "typo": (build_job(labels={"mustr.dev/time-limit": "1h"}), "did you mean muster.dev/time-limit?"),
    "capital": (build_job(annotations={"Muster.dev/queue": "true"}), "did you mean muster.dev/queue?"),
    "no-slash": (
        build_job(annotations={"muster.dev.min-members": "2"}),
        "did you mean muster.dev/min-members?",
    ),
    "both-wrong": (
        build_job(annotations={"muster.io/colour": "red"}),
        "muster's keys start with muster.dev/",
    ),
    "priority": (
        build_job(settings={"priority": 5}),
        "not a muster setting; set priorityClassName on the pods",
    ),
    "no-similar-key": (build_job(settings={"colour": "red"}), "muster.dev/colour is not a muster setting\n"),
    "enable": (
        build_team_namespace(labels={"muster.dev/enable": "true"}),
        "did you mean muster.dev/enabled?",
    ),
    "enabled-True": (
        build_team_namespace(labels={"muster.dev/enabled": "True"}),
        "is 'True', but must be exactly 'true'",
    ),
    "enabled-annotation": (build_team_namespace(settings={"enabled": True}), "make it a label"),
    "no-such-kind": (build_job(settings=ALL) | {"kind": "JOB"}, "muster.dev/min-members has no effect here"),
    "not-enabled": (
        [build_team_namespace(), build_job(namespace="team", settings=ALL)],
        "muster.dev/min-members has no effect here",
    ),
    "standalone-requeue": (build_pod(settings={"on-time-limit": "requeue"}), "cannot be restarted"),
    "ordered": (build_statefulset("db", 3, settings=ALL), "set podManagementPolicy: Parallel"),
    "never-gang-scheduled": (
        build_object("argoproj.io/v1alpha1", "Workflow", "w", settings=ALL, spec={}),
        "is capped at 1",
    ),
}


@pytest.mark.parametrize("case", WARNING_CASES)
def test_warning_fails_only_strict_review(case):
    obj, expected_text = WARNING_CASES[case]
    lenient, strict = run_review(obj), run_review(obj, "--strict")
    assert (lenient.exit_code, strict.exit_code) == (0, 1)
    assert expected_text in strict.stdout


@pytest.mark.parametrize(
    "obj",
    [
        build_job(
            labels={"cluster.dev/group": "a", "muster.example.com/type": "b", "muster": "c", "group": "d"}
        ),
        build_job(labels={"node-role.kubernetes.io/master": "", "master.example.com/zone": "a"}),
        build_job(annotations={"provisioning.muster.dev/group": "a"}),
        build_statefulset("db", 3, policy="Parallel", settings=ALL),
        build_statefulset("db", 1, settings=ALL),
        build_team_namespace(labels={"muster.dev/enabled": "false"}),
        build_namespace("team"),
        build_namespace("team", settings={"time-limit": "3d", "on-time-limit": "fail"}),
        build_cronjob(settings={"time-limit": "never", "on-time-limit": "fail"}),
    ],
)
def test_valid_manifest_passes_strict_review(obj):
    result = run_review(obj, "--strict")
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    ("obj", "expected_text"),
    [
        (
            build_job(parallelism="4", completions=4),
            'spec.parallelism is "4", but must be a non-negative integer',
        ),
        (build_job(parallelism=4, completions="4"), "remove the quotes"),
        (build_job(parallelism=2.5, completions=4), "spec.parallelism is 2.5"),
        (build_statefulset(replicas=-1), "spec.replicas is -1"),
        (build_cronjob(parallelism="4"), "spec.jobTemplate.spec."),
        (
            build_object("ray.io/v1", "RayCluster", "r", spec={"workerGroupSpecs": [{"replicas": "2"}]}),
            'spec.workerGroupSpecs[0].replicas is "2"',
        ),
    ],
)
def test_invalid_count_error_names_the_field(obj, expected_text):
    result = run_review(obj)
    assert (result.exit_code, result.stdout) == (2, "")
    assert expected_text in result.stderr


@pytest.mark.parametrize("time_limit", ["3d", "never"])
def test_policy_accepts_days_and_time_limit_defaults(time_limit):
    policy = {"defaults": {"time-limit": time_limit, "on-time-limit": "fail"}, "maxScheduleTimeout": "2d"}
    result = run_review(
        build_statefulset(settings={"schedule-timeout": "3d"}), "--policy", json.dumps(policy)
    )
    assert result.exit_code == 0, result.output
    assert "maximum of 2d" in result.stdout


def test_fail_on_a_service_is_denied():
    result = run_review(build_statefulset(settings={"on-time-limit": "fail"}))
    assert result.exit_code == 1
    assert "cannot make this StatefulSet fail" in result.stdout


@pytest.mark.parametrize("content", ["", "# nothing\n---\n", "apiVersion: v1\nkind: List\nitems: []\n"])
def test_empty_input_is_an_error(content):
    result = CliRunner().invoke(main, ["review", "-"], input=content)
    assert result.exit_code == 2
    assert "standard input: empty" in result.stderr
