"""Whether terminating a pod can fail its Job, according to the Job's `podFailurePolicy`."""

import pytest

from sandbox.manifests import build_job
from webhook.api.kinds import JOB
from webhook.api.workloads import DisruptionRisk, parse_workload


def build_exit_code_rule(action, operator, *exit_codes, **fields):
    return {"action": action, "onExitCodes": {"operator": operator, "values": list(exit_codes), **fields}}


def build_condition_rule(action, condition_type="DisruptionTarget", **fields):
    return {"action": action, "onPodConditions": [{"type": condition_type, **fields}]}


FAIL_ON_ERROR = build_exit_code_rule("FailJob", "NotIn", 0)
IGNORE_DISRUPTION = build_condition_rule("Ignore")
RULES_BY_RISK = {
    DisruptionRisk.NONE: {
        "no rules": [],
        "unrelated exit code": [build_exit_code_rule("FailJob", "In", 1, 42)],
        "both signals excluded": [build_exit_code_rule("FailJob", "NotIn", 137, 143)],
        "unrelated condition": [build_condition_rule("FailJob", "ConfigIssue")],
        "FailIndex": [build_exit_code_rule("FailIndex", "NotIn", 0)],
        "only Ignore": [IGNORE_DISRUPTION],
        "both signals ignored first": [build_exit_code_rule("Ignore", "In", 137, 143), FAIL_ON_ERROR],
        "both signals counted first": [build_exit_code_rule("Count", "NotIn", 1), FAIL_ON_ERROR],
    },
    DisruptionRisk.WITHOUT_CONDITION: {
        "disruption ignored first": [IGNORE_DISRUPTION, FAIL_ON_ERROR],
        "disruption counted first": [build_condition_rule("Count", status="True"), FAIL_ON_ERROR],
    },
    DisruptionRisk.ALWAYS: {
        "any error": [FAIL_ON_ERROR],
        "SIGKILL": [build_exit_code_rule("FailJob", "In", 137)],
        "SIGTERM": [build_exit_code_rule("FailJob", "In", 1, 143)],
        "one signal excluded": [build_exit_code_rule("FailJob", "NotIn", 143)],
        "disruption": [build_condition_rule("FailJob")],
        "disruption ignored last": [FAIL_ON_ERROR, IGNORE_DISRUPTION],
        "one signal ignored first": [build_exit_code_rule("Ignore", "In", 143), FAIL_ON_ERROR],
        "unrelated rule first": [build_exit_code_rule("FailJob", "In", 42), FAIL_ON_ERROR],
        "false condition ignored first": [build_condition_rule("Ignore", status="False"), FAIL_ON_ERROR],
        "one container ignored first": [
            build_exit_code_rule("Ignore", "In", 137, 143, containerName="sidecar"),
            FAIL_ON_ERROR,
        ],
    },
}


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        pytest.param(rules, risk, id=name)
        for risk, cases in RULES_BY_RISK.items()
        for name, rules in cases.items()
    ],
)
def test_disruption_risk_follows_the_first_matching_rule(rules, expected):
    job = build_job(spec={"podFailurePolicy": {"rules": rules}})
    assert parse_workload(JOB, job).disruption_risk is expected
