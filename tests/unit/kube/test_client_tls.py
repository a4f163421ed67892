"""The API client against a minimal TLS server: trust, credentials and broken connections."""

import json
import socket
import ssl
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sandbox.tls import CertificateAuthority
from webhook.kube.client import ApiError, create_client


class EchoAuthorizationHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.headers.get("Authorization", "hello").encode())


@pytest.fixture
def client_factory(tmp_path, monkeypatch):
    """A function from the fields of a kubeconfig's cluster to a client. The server's CA is in "old.crt"."""
    old_ca = CertificateAuthority("old", key_identifiers=False)
    for name, text in {
        "old.crt": old_ca.pem,
        "other.crt": CertificateAuthority("other").pem,
        **old_ca.issue_certificate("api"),
    }.items():
        (tmp_path / name).write_text(text)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "tls.crt", tmp_path / "tls.key")

    def build_client(fields, system_ca, user=None):
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / system_ca))
        cluster = {"server": f"https://127.0.0.1:{server.server_port}", "tls-server-name": "api"} | fields
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "users": [{"name": "test", "user": user or {}}],
            "clusters": [{"name": "test", "cluster": cluster}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        return create_client(str(tmp_path / "kubeconfig"))

    with ThreadingHTTPServer(("127.0.0.1", 0), EchoAuthorizationHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield build_client
        server.shutdown()


@pytest.mark.filterwarnings("ignore:Unverified HTTPS request")
@pytest.mark.parametrize(
    ("fields", "system_ca"),
    [
        ({"certificate-authority": "old.crt"}, "other.crt"),
        ({}, "old.crt"),
        ({"insecure-skip-tls-verify": True}, "other.crt"),
    ],
)
def test_ca_without_key_identifiers_is_trusted(client_factory, fields, system_ca):
    assert client_factory(fields, system_ca).get("/") == b"hello"


@pytest.mark.parametrize(
    ("fields", "system_ca"),
    [
        ({"certificate-authority": "other.crt"}, "old.crt"),
        ({}, "other.crt"),
        ({"certificate-authority": "old.crt", "tls-server-name": "another"}, "old.crt"),
    ],
)
def test_wrong_ca_or_server_name_is_rejected(client_factory, fields, system_ca):
    with pytest.raises(ApiError, match="CERTIFICATE_VERIFY_FAILED"):
        client_factory(fields, system_ca).get("/")


def test_exec_plugin_provides_token(client_factory):
    version = "client.authentication.k8s.io/v1"
    status = {"token": "from-plugin", "expirationTimestamp": "2100-01-01T00:00:00Z"}
    credential = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status})
    user = {"exec": {"apiVersion": version, "command": "echo", "args": [credential]}}
    assert client_factory({}, "old.crt", user).get("/") == b"Bearer from-plugin"


def test_broken_pipe_does_not_affect_other_connections(client_factory):
    pool = client_factory({}, "old.crt")._pool
    with closing(pool._new_conn()) as waiting, closing(pool._new_conn()) as broken:
        waiting.connect()
        waiting.sock.settimeout(0.2)
        # Consume the session tickets, whose processing would mask the leaked error.
        with pytest.raises(TimeoutError):
            waiting.sock.recv(1)
        broken.connect()
        socket.socket.shutdown(broken.sock, socket.SHUT_WR)
        with pytest.raises(BrokenPipeError):
            broken.sock.sendall(b"GET")
        with pytest.raises(TimeoutError):
            waiting.sock.recv(1)
