"""Upgrades and uninstalls that could leave muster installed but unreachable or unscheduled."""

import json

import pytest
import yaml

from sandbox import crds, manifests, tls
from sandbox.api import ApiError, wait_until
from sandbox.controlplane import ControlPlane
from sandbox.install import CHART
from webhook.api.policy import parse_policy

# All the values that the chart had at 5b19ad7. `--reuse-values` gives templates no others.
FIRST_RELEASE_NESTED_KEYS = {
    "image": "repository tag digest pullPolicy",
    "defaults": "wait-for-room gather-timeout schedule-timeout ready-timeout requeue-backoff",
    "certificates": "mode caLifetime lifetime issuerRef secretName caBundle",
    "clientCA": "configMapName key",
    "uninstallHook": "enabled",
    "service": "port",
    "podDisruptionBudget": "enabled maxUnavailable",
    "networkPolicy": "enabled webhookFrom metricsFrom",
    "metrics": "port",
    "serviceMonitor": "enabled interval labels",
    "alerts": "enabled labels certificateExpiry",
}
FIRST_RELEASE_TOP_LEVEL_KEYS = """
    imagePullSecrets maxScheduleTimeout passAfter schedulers kinds namespaceSelector objectSelector
    failurePolicy webhookAnnotations replicas workers host port drain sweepInterval logLevel resources
    priorityClassName nodeSelector tolerations affinity podLabels podAnnotations podSecurityContext
"""
CERT_MANAGER_KINDS = [
    crds.CustomKind("cert-manager.io", ("v1",), kind, f"{kind.lower()}s")
    for kind in ("Certificate", "Issuer")
]
OLD_CA, NEW_CA = (tls.CertificateAuthority(name).pem for name in ("old", "new"))
MODES = {
    "managed": {},
    "certManager": {"mode": "certManager"},
    "secret": {"mode": "secret", "secretName": "own", "caBundle": OLD_CA},
}


def test_templates_render_with_only_first_release_values(render):
    values = {}
    for key, default in yaml.safe_load((CHART / "values.yaml").read_text()).items():
        if key in FIRST_RELEASE_NESTED_KEYS:
            values[key] = dict.fromkeys(default.keys() - FIRST_RELEASE_NESTED_KEYS[key].split())
        elif key not in FIRST_RELEASE_TOP_LEVEL_KEYS.split():
            values[key] = None
    for option in ("alerts", "serviceMonitor", "networkPolicy"):
        values[option]["enabled"] = True
    chart = render(**values, passAfter="1h")
    assert "<no value>" not in chart.text
    assert "<nil>" not in chart.text
    assert parse_policy(chart.get_env()["MUSTER_POLICY"]).pass_after == 3600
    assert chart.server_template["spec"]["priorityClassName"] == "muster"


def test_pods_have_top_priority_and_hook_requests_nothing(render):
    chart = render()
    for template in (chart.server_template, chart.uninstaller_template):
        assert chart.get("PriorityClass", template["spec"]["priorityClassName"])["value"] == 10**9
    assert set(chart.uninstaller_template["spec"]["containers"][0]["resources"]["requests"].values()) == {"0"}
    assert not render(priorityClassName="own").list_objects("PriorityClass")


@pytest.fixture(scope="module")
def control_plane():
    with ControlPlane(scheduler=False, controller_manager=False) as control_plane:
        control_plane.api.create(manifests.build_namespace("ops", enabled=False))
        crds.install_crds(control_plane.api, CERT_MANAGER_KINDS)
        yield control_plane


@pytest.fixture(params=[3, 4], ids=["helm3", "helm4"])
def release(control_plane, request):
    """A function that runs Helm, by default `upgrade --install` with the given values. No pods run."""

    def run_helm(*arguments, **values):
        arguments = arguments or ("upgrade", "--install", "muster", CHART, "--values=-")
        options = {"version": request.param, "input": json.dumps(values), "check": False}
        return control_plane.run_helm(*arguments, "--namespace=ops", **options)

    yield run_helm
    run_helm("uninstall", "muster", "--no-hooks")


def get_resource_versions(control_plane):
    kinds = ("Deployment", *tls.WEBHOOK_CONFIGURATION_KINDS, "ClusterRole")
    return [control_plane.api.get(kind, "muster", "ops")["metadata"]["resourceVersion"] for kind in kinds]


@pytest.mark.parametrize("mode", MODES)
def test_certificate_mode_change_is_rejected_without_writes(control_plane, release, mode):
    assert release(certificates=MODES[mode]).returncode == 0
    before = get_resource_versions(control_plane)
    for other_mode in MODES.keys() - {mode}:
        assert f"cannot change from {mode} to {other_mode}" in release(certificates=MODES[other_mode]).stderr
    assert get_resource_versions(control_plane) == before
    assert release(certificates=MODES[mode], logLevel="debug").returncode == 0


def test_ca_bundle_rotation_requires_overlap(release):
    def deploy_bundle(bundle):
        return release(certificates=MODES["secret"] | {"caBundle": bundle})

    assert deploy_bundle(OLD_CA).returncode == 0
    assert "keeps none of the CAs in use" in deploy_bundle(NEW_CA).stderr
    assert [deploy_bundle(bundle).returncode for bundle in (NEW_CA + OLD_CA, NEW_CA)] == [0, 0]


def test_timed_out_hook_is_removed_and_priority_is_restricted(control_plane, release):
    assert release().returncode == 0
    api = control_plane.api.with_namespace("ops")

    def is_rejected(namespace):
        try:
            api.create(manifests.build_pod(namespace=namespace, priority_class="muster"), dry_run=True)
        except ApiError as error:
            return "only for muster's own pods" in error.message
        return False

    wait_until(lambda: is_rejected("default"))
    assert not is_rejected("ops")
    assert release("uninstall", "muster", "--timeout=1s").returncode
    assert api.list("Job") == []
    assert api.get("MutatingWebhookConfiguration", "muster")
