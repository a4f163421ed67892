"""Request handling, TLS, start-up and shutdown of a standalone `muster serve`."""

import contextlib
import http.client
import json
import os
import signal
import socket
import ssl
import time

import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from sandbox.manifests import build_job, build_pod
from tests.support.reviews import build_review
from tests.unit.server.standalone import JSON_HEADERS, VALID_REVIEW, StandaloneServer, run_server
from webhook.certificates.issue import generate_ca, parse_private_key, write_development_certificates

MAX_BODY_BYTES = 7 << 20


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("serve")) as muster:
        yield muster


@pytest.fixture
def muster(shared_server):
    """The shared server. After the test, the same child processes must still serve a review."""
    child_pids = shared_server.get_child_pids()
    yield shared_server
    assert shared_server.send_request("/mutate", VALID_REVIEW)[0] == 200
    assert shared_server.get_child_pids() == child_pids


def encode_review_with_field(obj, raw_value):
    """Return a review of `obj` with an extra field whose JSON_HEADERS is `raw_value`."""
    return json.dumps(build_review(obj | {"extra": "HERE"})).encode().replace(b'"HERE"', raw_value)


def split_into_chunks(body):
    return (body[start : start + 65536] for start in range(0, len(body), 65536))


DEEPLY_NESTED_JSON = b"[" * 200_000 + b"]" * 200_000
BAD_REQUESTS = {
    "empty": (b"", JSON_HEADERS, 400, "not valid"),
    "truncated": (VALID_REVIEW[:-9], JSON_HEADERS, 400, "not valid"),
    "not-utf-8": (VALID_REVIEW.replace(b"review-1", b"\xff\xfe"), JSON_HEADERS, 400, "not valid"),
    "not-an-object": (b"[]", JSON_HEADERS, 400, "Expected `object`"),
    "wrong-kind": (VALID_REVIEW.replace(b"AdmissionReview", b"Status"), JSON_HEADERS, 400, "$.kind"),
    "old-version": (VALID_REVIEW.replace(b"k8s.io/v1", b"k8s.io/v1beta1"), JSON_HEADERS, 400, "$.apiVersion"),
    "no-request": (VALID_REVIEW.replace(b'"request"', b'"response"'), JSON_HEADERS, 400, "`request`"),
    "null-object": (json.dumps(build_review(None, old=build_pod())).encode(), JSON_HEADERS, 400, "null"),
    "wrong-content-type": (VALID_REVIEW, {"Content-Type": "text/plain"}, 415, "application/json"),
    "no-content-type": (VALID_REVIEW, {}, 415, "application/json"),
    "deep-envelope": (
        VALID_REVIEW[:-1] + b',"extra":' + DEEPLY_NESTED_JSON + b"}",
        JSON_HEADERS,
        400,
        "nested too deeply",
    ),
    "deep-pod": (
        encode_review_with_field(build_pod(), DEEPLY_NESTED_JSON),
        JSON_HEADERS,
        400,
        "nested too deeply",
    ),
    "deep-job": (
        encode_review_with_field(build_job(), DEEPLY_NESTED_JSON),
        JSON_HEADERS,
        400,
        "nested too deeply",
    ),
}


@pytest.mark.parametrize("path", ["/mutate", "/validate"])
@pytest.mark.parametrize("name", BAD_REQUESTS)
def test_bad_request_gets_4xx_with_cause(muster, name, path):
    body, headers, status, expected_text = BAD_REQUESTS[name]
    actual_status, text = muster.send_request(path, body, headers)
    assert actual_status == status
    assert expected_text in text


@pytest.mark.parametrize("path", ["/mutate", "/validate"])
@pytest.mark.parametrize("obj", [build_pod(), build_job()], ids=["pod", "job"])
def test_nesting_at_api_server_limit_is_accepted(muster, obj, path):
    assert (
        muster.send_request(path, encode_review_with_field(obj, b'{"a":' * 10_000 + b"1" + b"}" * 10_000))[0]
        == 200
    )


@pytest.mark.parametrize("encode_body", [bytes, split_into_chunks])
@pytest.mark.parametrize(
    ("size", "status"), [(MAX_BODY_BYTES, 200), (MAX_BODY_BYTES + 1, 413), (2 * MAX_BODY_BYTES, 413)]
)
def test_body_size_limit_is_7_mib(muster, encode_body, size, status):
    actual_status, text = muster.send_request("/mutate", encode_body(VALID_REVIEW.ljust(size)))
    assert (actual_status, "7 MiB" in text) == (status, status == 413)


@contextlib.contextmanager
def send_request_head(muster, *headers):
    """Send a request line and `headers` without a body. Yield the socket and its response stream."""
    with muster.open_connection() as connection:
        connection.connect()
        lines = ["POST /mutate HTTP/1.1", "Host: localhost", "Content-Type: application/json", *headers]
        connection.sock.sendall("\r\n".join([*lines, "", ""]).encode())
        with connection.sock.makefile("rb") as response_stream:
            yield connection.sock, response_stream


def read_final_status(response_stream):
    return next(
        int(line[9:12]) for line in response_stream if line.startswith(b"HTTP/") and line[9:12] != b"100"
    )


def test_expect_header_gets_100_continue(muster):
    with send_request_head(muster, f"Content-Length: {len(VALID_REVIEW)}", "Expect: 100-continue") as (
        connection,
        response_stream,
    ):
        assert response_stream.readline().startswith(b"HTTP/1.1 100")
        connection.sendall(VALID_REVIEW)
        assert read_final_status(response_stream) == 200


def test_drain_closes_connection_of_in_flight_review(tmp_path):
    headers = f"Content-Length: {len(VALID_REVIEW)}", "Expect: 100-continue"
    with run_server(tmp_path) as muster, send_request_head(muster, *headers) as (connection, response_stream):
        assert response_stream.readline().startswith(b"HTTP/1.1 100")
        for child in muster.get_child_pids():
            os.kill(child, signal.SIGTERM)
        connection.sendall(VALID_REVIEW)
        assert read_final_status(response_stream) == 200
        assert http.client.parse_headers(response_stream)["Connection"] == "close"


@pytest.mark.parametrize(
    ("headers", "body", "status"),
    [
        ([f"Content-Length: {MAX_BODY_BYTES + 1}", "Expect: 100-continue"], b"", 413),
        (["Content-Length: many"], b"", 400),
        (["Content-Length: -1"], b"", 400),
        ([], b"", 400),
        (["Transfer-Encoding: chunked"], b"zz\r\n{}\r\n0\r\n\r\n", 400),
    ],
    ids=["length-too-large", "non-numeric-length", "negative-length", "no-length", "bad-chunk"],
)
def test_bad_framing_is_rejected_without_blocking(muster, headers, body, status):
    with send_request_head(muster, *headers) as (connection, response_stream):
        connection.sendall(body)
        assert read_final_status(response_stream) == status


def test_stalled_client_does_not_block_others(muster):
    with (
        send_request_head(muster, "Content-Length: 100"),
        socket.create_connection(("127.0.0.1", muster.port)),
    ):
        assert muster.send_request("/mutate", VALID_REVIEW)[0] == 200


def test_connection_is_reusable_after_4xx(muster):
    with muster.open_connection() as connection:
        for headers, status in (({}, 415), (JSON_HEADERS, 200)):
            connection.request("POST", "/mutate", VALID_REVIEW, headers)
            response = connection.getresponse()
            response.read()
            assert response.status == status


@pytest.mark.parametrize(("path", "status"), [("/healthz", 200), ("/mutate", 405), ("/metrics", 404)])
def test_status_of_other_paths(muster, path, status):
    assert muster.send_request(path)[0] == status


def test_certificate_reloads_unless_invalid(muster):
    (muster.cert_directory / "tls.crt").write_text("half written")
    assert muster.send_request("/readyz")[0] == 200
    write_development_certificates(muster.cert_directory, ["127.0.0.1"], time.time())
    assert muster.send_request("/readyz")[0] == 200


def write_client_certificate(path):
    """Write a self-signed client certificate and its key to `path`, which also serves as the CA file."""
    pair = generate_ca(time.time(), 3600)
    template, key = x509.load_pem_x509_certificate(pair.certificate), parse_private_key(pair.key)
    validity = template.not_valid_before_utc, template.not_valid_after_utc
    builder = x509.CertificateBuilder(template.subject, template.subject, key.public_key(), 1, *validity)
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM) + pair.key)
    return path


def test_client_ca_applies_to_reviews_but_not_probes(tmp_path):
    trusted = write_client_certificate(tmp_path / "trusted.pem")
    untrusted = write_client_certificate(tmp_path / "untrusted.pem")
    with run_server(tmp_path, "--client-ca", trusted) as muster:
        assert muster.send_request("/healthz")[0] == 200
        for path in ("/mutate", "/validate"):
            assert muster.send_request(path, VALID_REVIEW, client_certificate=trusted)[0] == 200
            assert muster.send_request(path, VALID_REVIEW) == (403, "a client certificate is required\n")
        with pytest.raises((ssl.SSLError, ConnectionError)):
            muster.send_request("/mutate", VALID_REVIEW, client_certificate=untrusted)


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        (["--port", "{used_port}"], "cannot listen on 127.0.0.1:{used_port}"),
        (["--policy", '{{"defaults": {{"ready-timeout": "soon"}}}}'], "ready-timeout is 'soon'"),
        (["--cert-dir", "tmp"], "cannot load tls.crt and tls.key from tmp"),
        (["--client-ca", "notes.txt"], "notes.txt"),
    ],
    ids=["used-port", "policy", "cert-dir", "client-ca"],
)
def test_invalid_flag_exits_with_cause(tmp_path, flags, expected_text):
    (tmp_path / "notes.txt").write_text("no certificate")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        used_port = listener.getsockname()[1]
        muster = StandaloneServer(tmp_path, *(flag.format(used_port=used_port) for flag in flags))
        assert muster.wait(60) == 2
    assert expected_text.format(used_port=used_port) in muster.log.read_text()
    assert "Traceback" not in muster.log.read_text()


@pytest.mark.parametrize("stop_signal", ["sigterm", "ctrl-c"])
def test_standalone_ignores_kubeconfig_and_exits_cleanly(tmp_path, stop_signal):
    with socket.create_server(("127.0.0.1", 0)) as cluster:
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "clusters": [
                {"name": "c", "cluster": {"server": f"http://127.0.0.1:{cluster.getsockname()[1]}"}}
            ],
        }
        (tmp_path / ".kube").mkdir()
        (tmp_path / ".kube" / "config").write_text(json.dumps(config))
        with run_server(tmp_path) as muster, muster.open_connection() as idle_connection:
            idle_connection.request("POST", "/mutate", VALID_REVIEW, JSON_HEADERS)
            assert b"patch" in idle_connection.getresponse().read()
            muster.terminate() if stop_signal == "sigterm" else muster.signal_process_group(signal.SIGINT)
            assert muster.wait(20) == 0
        cluster.setblocking(False)
        with pytest.raises(BlockingIOError):
            cluster.accept()
    # A child that had to be killed, or that raised, would be logged above info.
    lines = [json.loads(line) for line in muster.log.read_text().splitlines() if not line.startswith("Wrote")]
    assert [line for line in lines if line["level"] != "info"] == []
    assert list(muster.temporary_directory.iterdir()) == []


def test_idle_connections_close_before_slow_exit(tmp_path, monkeypatch):
    hang_at_exit = "import atexit, time; atexit.register(time.sleep, 60)"
    (tmp_path / "sitecustomize.py").write_text(hang_at_exit)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with run_server(tmp_path) as muster, muster.open_connection() as idle_connection:
        idle_connection.request("GET", "/healthz")
        idle_connection.getresponse().read()
        muster.terminate()
        assert idle_connection.sock.recv(1) == b""
        # The master kills the children only after 5 s, so they must still be running.
        time.sleep(0.5)
        states = [psutil.Process(pid).status() for pid in muster.get_child_pids()]
        assert (len(states), psutil.STATUS_ZOMBIE in states) == (2, False)
