"""Serving certificates, managed by muster or supplied by the operator."""

import base64
import json

import pytest
from cryptography import x509

from sandbox import manifests, tls
from sandbox.api import wait_until
from sandbox.install import NAME, NAMESPACE

API_SERVER_ONLY = {"scheduler": False, "controller_manager": False}


@pytest.fixture(scope="module")
def installation(module_cluster_factory):
    return module_cluster_factory(**API_SERVER_ONLY).install_muster({"failurePolicy": "Fail"}, replicas=3)


@pytest.fixture
def muster(installation, muster_log):
    muster_log.watch_installation(installation)
    return installation


def wait_for_consistent_certificate(muster):
    """Wait until every caBundle and served certificate matches the Secret, and return its files."""

    def read_consistent_secret():
        secret_files = tls.read_tls_secret(muster)
        assert {"ca.crt", "tls.crt"} <= secret_files.keys()
        assert tls.get_ca_bundles(muster) == {secret_files["ca.crt"]}
        leaf = x509.load_pem_x509_certificate(secret_files["tls.crt"].encode())
        replicas = muster.list_live_replicas()
        assert {tls.fetch_served_certificate(replica, secret_files["ca.crt"]) for replica in replicas} == {
            leaf
        }
        return secret_files

    secret_files = wait_until(
        read_consistent_secret, description="the Secret, webhooks and replicas to agree"
    )
    muster.wait_for_webhook()
    return secret_files


def test_concurrently_started_replicas_share_one_certificate(muster):
    expiry = x509.load_pem_x509_certificate(
        wait_for_consistent_certificate(muster)["tls.crt"].encode()
    ).not_valid_after_utc
    assert len(muster.list_live_replicas()) == 3
    wait_until(
        lambda: {
            replica.fetch_metric("muster_certificate_expiry_timestamp_seconds")
            for replica in muster.list_live_replicas()
        },
        predicate=lambda timestamps: timestamps == {expiry.timestamp()},
    )


@pytest.mark.parametrize("kind", tls.WEBHOOK_CONFIGURATION_KINDS)
@pytest.mark.parametrize("bundle", ["", tls.CertificateAuthority("other").pem], ids=["emptied", "replaced"])
def test_ca_bundle_is_reinjected_after_a_change(muster, kind, bundle):
    before = wait_for_consistent_certificate(muster)
    configuration = muster.api.get(kind, NAME)
    for webhook in configuration["webhooks"]:
        webhook["clientConfig"]["caBundle"] = base64.b64encode(bundle.encode()).decode()
    muster.api.replace(configuration)
    assert wait_for_consistent_certificate(muster) == before


@pytest.mark.parametrize("damage", ["deleted", "emptied", "corrupted"])
def test_damaged_secret_is_recreated_without_a_restart(muster, damage):
    wait_for_consistent_certificate(muster)
    pids = [replica.list_pids() for replica in muster.list_live_replicas()]
    if damage == "deleted":
        muster.api.delete("Secret", f"{NAME}-tls")
    else:
        data = {"tls.key": base64.b64encode(b"not a key").decode()} if damage == "corrupted" else None
        muster.api.patch("Secret", {"data": data}, f"{NAME}-tls")
    wait_until(
        lambda: "PRIVATE KEY" in tls.read_tls_secret(muster).get("tls.key", ""),
        description="a key in the Secret",
    )

    wait_for_consistent_certificate(muster)
    assert [replica.list_pids() for replica in muster.list_live_replicas()] == pids


def write_admission_config(directory, files):
    """Return the kube-apiserver flag that makes it present the client certificate in `files` to webhooks."""
    user = {
        "client-certificate-data": base64.b64encode(files["tls.crt"].encode()).decode(),
        "client-key-data": base64.b64encode(files["tls.key"].encode()).decode(),
    }
    kubeconfig = {"apiVersion": "v1", "kind": "Config", "users": [{"name": "*", "user": user}]}
    (directory / "kubeconfig").write_text(json.dumps(kubeconfig))
    version = {"apiVersion": "apiserver.config.k8s.io/v1"}
    plugin_config = version | {
        "kind": "WebhookAdmissionConfiguration",
        "kubeConfigFile": str(directory / "kubeconfig"),
    }
    plugins = [
        {"name": f"{webhook_type}AdmissionWebhook", "configuration": plugin_config}
        for webhook_type in ("Mutating", "Validating")
    ]
    admission = version | {"kind": "AdmissionConfiguration", "plugins": plugins}
    (directory / "admission").write_text(json.dumps(admission))
    return f"--admission-control-config-file={directory / 'admission'}"


def test_operator_supplied_secret_and_client_ca_are_used(cluster_factory, tmp_path):
    server_ca, client_ca = tls.CertificateAuthority("servers"), tls.CertificateAuthority("callers")
    flag = write_admission_config(tmp_path, client_ca.issue_certificate("kube-apiserver"))
    cluster = cluster_factory(audit=True, apiserver_flags=[flag], **API_SERVER_ONLY)
    api = cluster.api.with_namespace(NAMESPACE)
    api.create(manifests.build_namespace(NAMESPACE, enabled=False))
    api.create(manifests.build_object("v1", "ConfigMap", "callers", data={"ca.crt": client_ca.pem}))
    secret = api.create(
        manifests.build_object(
            "v1", "Secret", "own", stringData=server_ca.issue_certificate(tls.SERVICE_HOSTNAME)
        )
    )
    certificates = {"mode": "secret", "secretName": "own", "caBundle": server_ca.pem}
    muster = cluster.install_muster({"certificates": certificates, "clientCA": {"configMapName": "callers"}})
    [replica] = muster.list_live_replicas()

    with tls.create_connection_pool(replica, server_ca.pem) as anonymous_pool:
        assert anonymous_pool.request("GET", "/healthz").status == 200
        for path in ("/mutate", "/validate"):
            assert anonymous_pool.request("POST", path, json={}).status in (401, 403)

    renewed = server_ca.issue_certificate(tls.SERVICE_HOSTNAME)
    api.patch(secret, {"stringData": renewed})
    leaf = x509.load_pem_x509_certificate(renewed["tls.crt"].encode())
    wait_until(
        lambda: tls.fetch_served_certificate(replica, server_ca.pem) == leaf,
        description="the renewed certificate",
    )
    muster.wait_for_webhook()
    assert tls.get_ca_bundles(muster) == {server_ca.pem}
    audit_events = cluster.control_plane.list_audit_events(muster.user)
    assert not [event for event in audit_events if "/secrets" in event["requestURI"]]
