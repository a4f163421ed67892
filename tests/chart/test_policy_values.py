"""The chart values that configure muster's policy, and the schema that validates all values."""

import json

import pytest

from webhook.api.policy import parse_policy

CUSTOM_KIND = {"apiVersion": "example.com/v1", "kind": "Sim", "plural": "sims", "replicas": ["spec.size"]}


def get_policy(chart):
    return json.loads(chart.get_env()["MUSTER_POLICY"])


def list_operations(hook, group, resource):
    rules = [rule for rule in hook["rules"] if group in rule["apiGroups"] and resource in rule["resources"]]
    return [operation for rule in rules for operation in rule["operations"]]


def test_unquoted_defaults_become_strings(render):
    values = {"wait-for-room": False, "min-members": 10_000_000, "requeue-limit": 0}
    expected = {"wait-for-room": "false", "min-members": "10000000", "requeue-limit": "0"}
    assert get_policy(render(defaults=values))["defaults"].items() > expected.items()


def test_policy_values_reach_the_server(render):
    values = {"maxScheduleTimeout": "2h", "passAfter": "10m", "kinds": [CUSTOM_KIND]}
    policy = get_policy(render(schedulers={"batch": "volcano", "yunikorn": None}, **values))
    assert policy.items() > values.items()
    assert policy["schedulers"]["batch"] == policy["schedulers"]["volcano"] == "volcano"
    assert "yunikorn" not in policy["schedulers"]


@pytest.mark.parametrize(
    ("time_limit", "action"), [("3d", "fail"), ("never", "suspend"), ("1d12h", "requeue")]
)
def test_time_limit_defaults_reach_the_server(render, time_limit, action):
    chart = render(defaults={"time-limit": time_limit, "on-time-limit": action}, fairHalfLife="7d")
    policy = parse_policy(chart.get_env()["MUSTER_POLICY"])
    assert policy.defaults["muster.dev/time-limit"] == time_limit
    assert policy.defaults["muster.dev/on-time-limit"] == action
    assert policy.fair_half_life == 7 * 86400


def test_days_are_converted_for_consumers_without_them(render):
    chart = render(
        certificates={"mode": "certManager", "caLifetime": "3650d", "lifetime": "1.1d30m"},
        alerts={"enabled": True, "certificateExpiry": "0d1.5d"},
        drain="0.001d",
    )
    assert chart.get("Certificate", "muster-ca")["spec"]["duration"] == "87600h"
    assert chart.get("Certificate")["spec"]["duration"] == "26.4h30m"
    assert f"time() < {36 * 3600}" in chart.text
    assert chart.server_template["spec"]["terminationGracePeriodSeconds"] == 86 + 25


def test_added_kind_is_readable_and_validated(render):
    chart = render(kinds=[CUSTOM_KIND])
    assert chart.get_verbs("example.com", "sims") == {"get", "list", "watch"}
    assert chart.get_verbs("example.com", "sims", name="muster-uninstall") == set()
    assert list_operations(chart.webhooks["/validate workloads"], "example.com", "sims") == [
        "CREATE",
        "UPDATE",
    ]
    assert list_operations(chart.webhooks["/mutate workloads"], "example.com", "sims") == []


def test_kind_with_suspend_field_is_patchable(render):
    chart = render(kinds=[{**CUSTOM_KIND, "suspend": "spec.paused"}])
    assert chart.get_verbs("example.com", "sims") == {"get", "list", "watch", "patch"}
    assert chart.get_verbs("example.com", "sims", name="muster-uninstall") == {"list", "patch"}
    assert chart.get_verbs("apps", "deployments") == {"get", "list", "watch"}


def test_run_to_completion_kind_is_mutated_on_create(render):
    hook = render(kinds=[{**CUSTOM_KIND, "runToCompletion": True}]).webhooks["/mutate workloads"]
    assert (
        list_operations(hook, "example.com", "sims") == list_operations(hook, "batch", "jobs") == ["CREATE"]
    )
    assert list_operations(hook, "batch", "cronjobs") == []


@pytest.mark.parametrize(("key", "count"), [("namespaceSelector", 6), ("objectSelector", 2)])
def test_selector_extends_built_in_selector(render, key, count):
    exists = {"key": "team", "operator": "Exists"}
    selector = {"matchLabels": {"tier": "1"}, "matchExpressions": [exists]}
    default_hooks, narrowed_chart = render().webhooks, render(**{key: selector})
    hooks = {name: hook for name, hook in narrowed_chart.webhooks.items() if key in hook}
    assert len(hooks) == count
    for name, hook in hooks.items():
        added = [{"key": "tier", "operator": "In", "values": ["1"]}, exists]
        assert hook[key]["matchExpressions"] == default_hooks[name][key]["matchExpressions"] + added
    assert get_policy(narrowed_chart)[key] == selector


@pytest.mark.parametrize(
    ("values", "expected_name"),
    [
        ({"replicaCount": 3}, "replicaCount"),
        ({"image": {"name": "muster"}}, "name"),
        ({"defaults": {"min-member": 2}}, "min-member"),
        ({"defaults": {"min-members": "lots"}}, "min-members"),
        ({"defaults": {"gather-timeout": 300}}, "gather-timeout"),
        ({"defaults": {"gather-timeout": "never"}}, "gather-timeout"),
        ({"defaults": {"time-limit": "1w"}}, "time-limit"),
        ({"defaults": {"on-time-limit": "kill"}}, "on-time-limit"),
        ({"drain": "5 seconds"}, "drain"),
        ({"failurePolicy": "Open"}, "failurePolicy"),
        ({"schedulers": {"batch": "slurm"}}, "batch"),
        ({"kinds": [{**CUSTOM_KIND, "plural": "*"}]}, "plural"),
        ({"namespaceSelector": {"team": "a"}}, "team"),
        ({"certificates": {"mode": "secret", "secretName": "mine"}}, "certificates.caBundle"),
        ({"certificates": {"mode": "secret", "caBundle": "-----BEGIN CERTIFICATE-----"}}, "secretName"),
        ({"serviceMonitor": {"enabled": True}, "metrics": {"port": 0}}, "metrics.port"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_value_is_rejected_by_name(helm, values, expected_name):
    result = helm("template", "muster", **values)
    assert result.returncode != 0
    assert expected_name in result.stderr
