"""A third-party admission webhook for pods, served on loopback."""

import base64
import contextlib
import http.server
import json
import ssl
import threading

from sandbox import manifests, tls
from sandbox.api import wait_until


class _AdmissionHandler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        self.server.reviewed_pods.append(request["object"])
        response = self.server.build_response(request["object"]) | {"uid": request["uid"]}
        body = json.dumps(review | {"response": response}).encode()
        self.send_response_only(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextlib.contextmanager
def serve_foreign_webhook(namespace, certificate_directory, kind, build_response):
    """Serve a webhook for pods created in `namespace`, and yield the live list of reviewed pods.

    `kind` is the kind of webhook configuration. `build_response(pod)` returns the AdmissionResponse.
    """
    authority, context = tls.CertificateAuthority("other"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    (certificate_directory / "pair.pem").write_text(
        "".join(authority.issue_certificate("localhost").values())
    )
    context.load_cert_chain(certificate_directory / "pair.pem")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _AdmissionHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.reviewed_pods, server.build_response = [], build_response
        threading.Thread(target=server.serve_forever, daemon=True).start()
        ca_bundle = base64.b64encode(authority.pem.encode()).decode()
        webhook = {
            "name": "other.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {"url": f"https://localhost:{server.server_port}", "caBundle": ca_bundle},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
            "rules": [
                {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}
            ],
        }
        # The API server calls configurations in name order, so "z-" runs after muster's.
        configuration = namespace.create(
            manifests.build_object("admissionregistration.k8s.io/v1", kind, "z-", webhooks=[webhook])
        )
        try:
            wait_until(
                lambda: namespace.create(manifests.build_pod(), dry_run=True) and server.reviewed_pods,
                description="the webhook to receive a review",
            )
            yield server.reviewed_pods
        finally:
            namespace.api.delete(configuration)
            server.shutdown()
