"""A standalone `muster serve` with idle or disconnecting clients, and after a crash."""

import contextlib
import resource
import socket
import ssl
import struct
import sys

import psutil
import pytest
import urllib3

from sandbox.api import wait_until
from sandbox.process import Process, find_free_port
from tests.unit.server.standalone import JSON_HEADERS, VALID_REVIEW, run_server

IDLE_CONNECTION_COUNT = 1100


@pytest.fixture
def stack():
    """An ExitStack, with RLIMIT_NOFILE raised for the client ends of the connections."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2 * IDLE_CONNECTION_COUNT), limits[1]))
    with contextlib.ExitStack() as stack:
        yield stack
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def post_review(connection):
    connection.request("POST", "/mutate", VALID_REVIEW, JSON_HEADERS)
    with connection.getresponse() as response:
        return response.status, b"patch" in response.read()


@pytest.mark.parametrize(
    "payload",
    [None, b"", b"GET /healthz HTTP/1.1\r\nHost: h\r\n\r\n"],
    ids=["no-handshake", "no-request", "one-request"],
)
def test_idle_connections_block_no_new_or_active_client(tmp_path, stack, payload):
    muster = stack.enter_context(run_server(tmp_path))
    context = ssl.create_default_context(cafile=muster.cert_directory / "ca.crt")
    active_connection = stack.enter_context(muster.open_connection())
    for number in range(IDLE_CONNECTION_COUNT):
        if number % 100 == 0:
            assert post_review(active_connection) == (200, True)
        idle_socket = stack.enter_context(socket.create_connection(("127.0.0.1", muster.port), timeout=10))
        if payload is not None:
            stack.enter_context(context.wrap_socket(idle_socket, server_hostname="localhost")).sendall(
                payload
            )

    assert muster.send_request("/readyz")[0] == muster.send_request("/mutate", VALID_REVIEW)[0] == 200
    assert post_review(active_connection) == (200, True)
    assert "too many connections" in muster.log.read_text()
    assert "Traceback" not in muster.log.read_text()


@pytest.mark.parametrize("resets", [False, True], ids=["closes", "resets"])
@pytest.mark.parametrize(
    "payload", [b"", b"GET /healthz HTTP/1.1\r\nHost: h\r\n\r\n" * 3], ids=["silent", "requests"]
)
def test_client_disconnect_breaks_no_other_connection(tmp_path, stack, payload, resets):
    muster = stack.enter_context(run_server(tmp_path))
    context = ssl.create_default_context(cafile=muster.cert_directory / "ca.crt")
    active_connection = stack.enter_context(muster.open_connection())
    for _ in range(30):
        tcp_socket = socket.create_connection(("127.0.0.1", muster.port), timeout=10)
        with context.wrap_socket(tcp_socket, server_hostname="localhost") as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
            client.sendall(payload)
        assert [post_review(active_connection) for _ in range(3)] == [(200, True)] * 3


def test_metrics_port_limits_connections_and_serves_samples(tmp_path, stack):
    port = find_free_port()
    muster = stack.enter_context(run_server(tmp_path, "--metrics-port", port))
    for _ in range(120):
        stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=10))
    assert muster.send_request("/mutate", VALID_REVIEW)[0] == 200

    # Another process recorded the sample, so this fails if prometheus-client is not in multiprocess mode.
    sample = 'muster_admission_duration_seconds_count{kind="Pod",verdict="patched",webhook="mutate"} 1.0'
    assert sample in urllib3.request("GET", f"http://127.0.0.1:{port}/metrics", timeout=10).data.decode()
    wait_until(lambda: max(psutil.Process(pid).num_fds() for pid in muster.get_child_pids()) < 100)


def test_startup_removes_only_stale_runtime_directories(tmp_path):
    (temporary_directory := tmp_path / "shared").mkdir()
    (temporary_directory / "muster-notes").mkdir()

    @contextlib.contextmanager
    def start_server(name):
        port = find_free_port()
        command = [sys.executable, "-m", "webhook", "serve", "--port", port, "--metrics-port", 0]
        process = Process(command, tmp_path / name, {"TMPDIR": str(temporary_directory)}, tmp_path)
        try:
            wait_until(
                lambda: process.check_running() or len(psutil.Process(process.pid).children()) == 2, 60
            )
            yield process
        finally:
            process.kill()

    with start_server("running"):
        retained_paths = set(temporary_directory.iterdir())
        with start_server("crashing") as crashing:
            children = psutil.Process(crashing.pid).children()
        wait_until(lambda: all(map(has_exited, children)))
        [stale_directory] = set(temporary_directory.iterdir()) - retained_paths
        with start_server("next"):
            assert not stale_directory.exists()
            assert retained_paths < set(temporary_directory.iterdir())


def has_exited(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
