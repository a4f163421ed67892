"""Sends AdmissionReviews directly to a replica, so that latencies exclude the API server's own time."""

import base64
import time
import uuid
from typing import NamedTuple

import jsonpatch
import msgspec
import urllib3

from sandbox.install import NAME, NAMESPACE


class ReviewResult(NamedTuple):
    latency_ms: float
    response: dict

    def compute_patched_labels(self, obj):
        """Return the labels of `obj` after applying the response's patch."""
        patch = msgspec.json.decode(base64.b64decode(self.response.get("patch", "")) or b"[]")
        return jsonpatch.apply_patch(obj, patch)["metadata"].get("labels", {})


def encode_review(obj):
    """Return the JSON body of an AdmissionReview for the creation of `obj`."""
    group, _, version = obj["apiVersion"].rpartition("/")
    request = {
        "uid": str(uuid.uuid4()),
        "kind": {"group": group, "version": version, "kind": obj["kind"]},
        "resource": {"group": group, "version": version, "resource": obj["kind"].lower() + "s"},
        "namespace": obj["metadata"]["namespace"],
        "operation": "CREATE",
        "userInfo": {"username": "benchmark"},
        "object": obj,
    }
    return msgspec.json.encode(
        {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}
    )


class AdmissionClient:
    """One keep-alive connection to `replica`, verified against the CA in muster's TLS Secret."""

    def __init__(self, muster, replica):
        ca_pem = base64.b64decode(muster.api.get("Secret", f"{NAME}-tls")["data"]["ca.crt"]).decode()
        tls_options = {"ca_cert_data": ca_pem, "server_hostname": f"{NAME}.{NAMESPACE}.svc"}
        self._pool = urllib3.HTTPSConnectionPool(
            replica.host, replica.port, timeout=30, retries=False, **tls_options
        )
        self._pool.request("GET", "/healthz")  # Excludes the TLS handshake from the first sample.

    def send_review(self, path, body):
        start = time.perf_counter()
        response = self._pool.urlopen("POST", path, body, headers={"Content-Type": "application/json"})
        latency_ms = 1000 * (time.perf_counter() - start)
        if response.status != 200:
            raise RuntimeError(f"POST {path} returned status {response.status}: {response.data[:500]!r}")
        return ReviewResult(latency_ms, msgspec.json.decode(response.data)["response"])
