"""The chart rendered with default values."""

import json
import tomllib

import pytest

from sandbox.binaries import ROOT


def test_strict_lint_passes(helm):
    result = helm("lint", "--strict")
    assert result.returncode == 0, result.stdout


def test_rendering_is_deterministic(render):
    assert render().text == render().text


def test_fields_written_by_muster_are_not_rendered(render):
    chart = render()
    assert "caBundle" not in chart.text
    assert chart.get("Secret", "muster-tls").keys() == {"apiVersion", "kind", "metadata", "type"}
    assert "spec" not in chart.get("Lease")


def test_image_defaults_to_local_build_of_this_version(render):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    (container,) = render().server_template["spec"]["containers"]
    assert container["image"] == f"muster:{version}"
    assert container["command"] == ["muster", "serve"]
    assert "args" not in container


@pytest.mark.parametrize(("release", "name"), [("prod", "prod-muster"), ("a" * 53, "a" * 53)])
def test_server_env_matches_object_names(render, release, name):
    chart = render(release)
    assert chart.get_env(chart.get("Deployment", name)["spec"]["template"])["MUSTER_NAME"] == name
    for kind in ["Service", "Lease", "MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"]:
        assert chart.get(kind, name)
    assert chart.get("Secret", f"{name}-tls")
    assert max(len(obj["metadata"]["name"]) for obj in chart.objects) <= 63


def test_rollout_keeps_all_replicas_available(render):
    spec = render().get("Deployment")["spec"]
    assert spec["replicas"] == 2
    assert spec["strategy"]["rollingUpdate"]["maxUnavailable"] == 0


def test_root_filesystem_is_read_only_except_tmp(render):
    chart = render()
    for template in [chart.server_template, chart.uninstaller_template]:
        (container,) = template["spec"]["containers"]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert [mount["mountPath"] for mount in container["volumeMounts"]] == ["/tmp"]


def test_crd_is_kept_on_uninstall(render):
    crd = render().get("CustomResourceDefinition", "gangs.muster.dev")
    assert crd["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"
    columns = [column["name"] for column in crd["spec"]["versions"][0]["additionalPrinterColumns"]]
    assert {"Phase", "Size", "Min", "Ready", "Position", "Age", "Message"} <= set(columns)


def test_only_provisioning_requests_fail_closed(render):
    policies = {
        name: (hook["failurePolicy"], hook["timeoutSeconds"]) for name, hook in render().webhooks.items()
    }
    assert policies.pop("/validate provisioningrequests") == ("Fail", 10)
    assert set(policies.values()) == {("Ignore", 5)}


def test_webhooks_select_only_enabled_namespaces(render):
    for hook in render().webhooks.values():
        assert hook["namespaceSelector"]["matchExpressions"] == [
            {"key": "muster.dev/enabled", "operator": "In", "values": ["true"]},
            {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["kube-system", "ops"]},
        ]


def test_uninstall_hook_receives_policy(render):
    chart = render(passAfter="2h")
    assert chart.get("Job", "muster-uninstall")["metadata"]["annotations"]["helm.sh/hook"] == "pre-delete"
    assert chart.uninstaller_template["spec"]["containers"][0]["command"] == ["muster", "uninstall"]
    assert json.loads(chart.get_env(chart.uninstaller_template)["MUSTER_POLICY"])["passAfter"] == "2h"


def test_server_selectors_exclude_uninstall_pod(render):
    chart = render(podLabels={"app.kubernetes.io/component": "server"})
    service_selector = chart.get("Service")["spec"]["selector"]
    pdb_selector = chart.get("PodDisruptionBudget")["spec"]["selector"]["matchLabels"]
    for selector in [service_selector, pdb_selector]:
        assert selector.items() <= chart.server_template["metadata"]["labels"].items()
        assert not selector.items() <= chart.uninstaller_template["metadata"]["labels"].items()


def test_rbac_allows_reading_only_the_tls_secret(render):
    chart = render()
    for role in chart.list_objects("ClusterRole"):
        assert not {"secrets", "*"} & {name for rule in role["rules"] for name in rule["resources"]}
    rules = [rule for rule in chart.get("Role")["rules"] if "secrets" in rule["resources"]]
    assert [rule.get("resourceNames") for rule in rules if rule["verbs"] != ["create"]] == [["muster-tls"]]


def test_only_uninstaller_can_delete_webhooks(render):
    chart = render()
    resource = ("admissionregistration.k8s.io", "mutatingwebhookconfigurations")
    assert "delete" not in chart.get_verbs(*resource)
    assert chart.get_verbs(*resource, name=chart.uninstaller_template["spec"]["serviceAccountName"]) == {
        "get",
        "delete",
    }


def test_viewers_can_read_gangs(render):
    chart = render()
    labels = chart.get("ClusterRole", "muster-view")["metadata"]["labels"]
    assert labels["rbac.authorization.k8s.io/aggregate-to-view"] == "true"
    assert chart.get_verbs("muster.dev", "gangs", name="muster-view") == {"get", "list", "watch"}
