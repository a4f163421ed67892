"""The chart values that configure how muster is deployed."""

import base64

PEM = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"


def get_volume_at(chart, path):
    spec = chart.server_template["spec"]
    (name,) = [mount["name"] for mount in spec["containers"][0]["volumeMounts"] if mount["mountPath"] == path]
    return next(volume for volume in spec["volumes"] if volume["name"] == name)


def test_server_values_become_environment_variables(render):
    lifetimes = {"caLifetime": "2m", "lifetime": "30s"}
    chart = render(certificates=lifetimes, sweepInterval="2s", workers=3, logLevel="debug", host="::")
    expected = {
        "MUSTER_CA_LIFETIME": "2m",
        "MUSTER_CERT_LIFETIME": "30s",
        "MUSTER_SWEEP_INTERVAL": "2s",
        "MUSTER_WORKERS": "3",
        "MUSTER_LOG_LEVEL": "debug",
        "MUSTER_HOST": "::",
        "MUSTER_NAMESPACE": "ops",
        "MUSTER_FOLLOW_REGISTRATION": "true",
    }
    assert chart.get_env().items() > expected.items()


def test_grace_period_exceeds_drain(render):
    chart = render(drain="1m30s")
    assert chart.get_env()["MUSTER_DRAIN"] == "1m30s"
    assert chart.server_template["spec"]["terminationGracePeriodSeconds"] == 115


def test_ports_match_from_webhook_to_process(render):
    chart = render(port=10250, service={"port": 9443}, metrics={"port": 0})
    assert {hook["clientConfig"]["service"]["port"] for hook in chart.webhooks.values()} == {9443}
    assert chart.get("Service")["spec"]["ports"] == [{"name": "https", "port": 9443, "targetPort": "https"}]
    assert chart.server_template["spec"]["containers"][0]["ports"] == [
        {"name": "https", "containerPort": 10250}
    ]
    assert (chart.get_env()["MUSTER_PORT"], chart.get_env()["MUSTER_METRICS_PORT"]) == ("10250", "0")


def test_failure_policy_applies_to_all_webhooks(render):
    assert {hook["failurePolicy"] for hook in render(failurePolicy="Fail").webhooks.values()} == {"Fail"}


def test_image_and_placement_apply_to_both_pods(render):
    placement = {
        "priorityClassName": "critical",
        "nodeSelector": {"pool": "system"},
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"nodeAffinity": {}},
        "imagePullSecrets": [{"name": "login"}],
    }
    digest = "sha256:" + "0" * 64
    image = {"repository": "example.com/muster", "digest": digest}
    chart = render(image=image, podAnnotations={"a": "b"}, **placement)
    for template in [chart.server_template, chart.uninstaller_template]:
        assert template["spec"].items() > placement.items()
        assert template["spec"]["containers"][0]["image"] == f"example.com/muster@{digest}"
        assert template["metadata"]["annotations"] == {"a": "b"}


def test_replicas_and_pdb_follow_values(render):
    chart = render(replicas=4, podDisruptionBudget={"maxUnavailable": "50%"})
    assert chart.get("Deployment")["spec"]["replicas"] == 4
    assert chart.get("PodDisruptionBudget")["spec"]["maxUnavailable"] == "50%"
    assert not render(podDisruptionBudget={"enabled": False}).list_objects("PodDisruptionBudget")


def test_cert_manager_issues_certificate_and_injects_ca(render):
    chart = render(certificates={"mode": "certManager"}, webhookAnnotations={"a": "b"})
    serving = chart.get("Certificate")["spec"]
    assert serving["dnsNames"] == ["muster.ops.svc"]
    assert (
        get_volume_at(chart, chart.get_env()["MUSTER_CERT_DIR"])["secret"]["secretName"]
        == serving["secretName"]
    )
    ca = chart.get("Certificate", "muster-ca")["spec"]
    assert chart.get("Issuer", serving["issuerRef"]["name"])["spec"]["ca"]["secretName"] == ca["secretName"]
    assert chart.get("Issuer", ca["issuerRef"]["name"])["spec"] == {"selfSigned": {}}
    for kind in ["MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"]:
        annotations = chart.get(kind)["metadata"]["annotations"]
        assert annotations == {"cert-manager.io/inject-ca-from": "ops/muster", "a": "b"}
    assert "caBundle" not in chart.text


def test_cert_manager_uses_existing_issuer(render):
    issuer = {"name": "company", "kind": "ClusterIssuer"}
    chart = render(certificates={"mode": "certManager", "issuerRef": issuer})
    assert [obj["spec"]["issuerRef"] for obj in chart.list_objects("Certificate")] == [issuer]
    assert not chart.list_objects("Issuer")


def test_provided_secret_is_mounted_without_secret_rbac(render):
    chart = render(certificates={"mode": "secret", "secretName": "mine", "caBundle": PEM})
    assert get_volume_at(chart, chart.get_env()["MUSTER_CERT_DIR"])["secret"]["secretName"] == "mine"
    bundles = {hook["clientConfig"]["caBundle"] for hook in chart.webhooks.values()}
    assert bundles == {base64.b64encode(PEM.encode()).decode()}
    assert not chart.list_objects("Secret")
    assert not chart.get_verbs("", "secrets", kind="Role")
    verbs = chart.get_verbs("admissionregistration.k8s.io", "mutatingwebhookconfigurations")
    assert verbs == {"get", "list", "watch"}


def test_client_ca_is_mounted(render):
    chart = render(clientCA={"configMapName": "callers", "key": "root.pem"})
    directory, _, file_name = chart.get_env()["MUSTER_CLIENT_CA"].rpartition("/")
    expected = {"name": "callers", "items": [{"key": "root.pem", "path": file_name}]}
    assert get_volume_at(chart, directory)["configMap"] == expected


def test_optional_objects_are_disabled_by_default(render):
    kinds = {obj["kind"] for obj in render().objects}
    assert not kinds & {"NetworkPolicy", "ServiceMonitor", "PrometheusRule", "Certificate", "Issuer"}


def test_network_policy_restricts_webhook_peers(render):
    peers = [{"ipBlock": {"cidr": "192.0.2.0/24"}}]
    spec = render(networkPolicy={"enabled": True, "webhookFrom": peers}).get("NetworkPolicy")["spec"]
    assert spec["ingress"] == [{"ports": [{"port": 8443}], "from": peers}, {"ports": [{"port": 8080}]}]


def test_service_monitor_selects_metrics_port(render):
    chart = render(serviceMonitor={"enabled": True, "labels": {"release": "prometheus"}})
    monitor, service = chart.get("ServiceMonitor"), chart.get("Service")
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["spec"]["endpoints"][0]["port"] in [port["name"] for port in service["spec"]["ports"]]


def test_alerts_are_scoped_to_the_release(render):
    chart = render(alerts={"enabled": True, "certificateExpiry": "48h"})
    (group,) = chart.get("PrometheusRule")["spec"]["groups"]
    rules = {rule["alert"]: rule["expr"] for rule in group["rules"]}
    names = {"NoLeader", "UnexplainedGatedPods", "PodsMissedWebhook", "CertificateExpiring"}
    assert rules.keys() == {f"Muster{name}" for name in names}
    assert all('{namespace="ops", service="muster"}' in expression for expression in rules.values())
    assert rules["MusterCertificateExpiring"].endswith("< 172800")


def test_uninstall_hook_can_be_disabled(render):
    assert (
        len(render().list_objects("Job")),
        render(uninstallHook={"enabled": False}).list_objects("Job"),
    ) == (1, [])
