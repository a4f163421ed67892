"""The undocumented behaviour of Flask and gunicorn that the server depends on."""

import signal
import socket
from types import SimpleNamespace

import pytest
from flask import request, session
from gunicorn.config import Config
from gunicorn.glogging import Logger
from gunicorn.workers.ggevent import GeventWorker

from tests.unit.server.standalone import JSON_HEADERS, VALID_REVIEW
from webhook.api.policy import parse_policy
from webhook.offline.file_lister import FileLister
from webhook.server.app import create_app
from webhook.server.metrics import AdmissionMetrics
from webhook.server.workers import Worker


@pytest.fixture
def app():
    policy = parse_policy()
    return create_app(FileLister((), policy), policy, AdmissionMetrics())


@pytest.fixture
def worker():
    config = Config()
    config.set("http_parser", "python")
    worker = Worker(0, 0, [], None, 10, config, Logger(config))
    worker.tmp.close()
    return worker


def test_flask_hook_can_read_and_modify_response(app):
    closed_kinds = []

    @app.after_request
    def update_response(response):
        response.headers["Seen"] = f"{request.headers['Content-Type']} {response.headers['Content-Length']}"
        response.status_code = 201
        response.call_on_close(lambda: closed_kinds.append(response.json["kind"]))
        return response

    with app.test_client().post("/mutate", data=VALID_REVIEW, headers=JSON_HEADERS) as response:
        assert (response.status_code, response.content_type) == (201, "application/json")
        assert response.headers["Seen"] == f"application/json {len(response.data)}"
    assert closed_kinds == ["AdmissionReview"]


def test_flask_reuses_url_adapters_and_session(app):
    sessions = []
    app.before_request(lambda: sessions.append(session._get_current_object()))
    client = app.test_client()
    paths = ["/healthz", "/mutate", "/other"] * 2
    assert [client.get(path).status_code for path in paths] == [200, 405, 404] * 2
    assert app._get_adapter.cache_info().hits == 3
    assert len(set(map(id, sessions))) == 1


def test_gunicorn_passes_connection_and_writes_with_sendall(app, worker):
    """Any other write would bypass `_BufferedSocket`, and the limiter tracks connections by identity."""
    used_connections, writes = [], []
    worker.wsgi, worker._limiter = app, SimpleNamespace(mark_used=used_connections.append)

    class RecordingSocket(socket.socket):
        def send(self, data):
            writes.append(data)
            return len(data)

    server_socket, client = socket.socketpair()
    head = "POST /mutate HTTP/1.1\r\nHost: h\r\nContent-Type: application/json\r\n"
    with client, RecordingSocket(fileno=server_socket.detach()) as connection:
        client.sendall(f"{head}Content-Length: {len(VALID_REVIEW)}\r\n\r\n".encode() + VALID_REVIEW)
        client.shutdown(socket.SHUT_WR)
        listener = SimpleNamespace(getsockname=lambda: ("127.0.0.1", 1))
        GeventWorker.handle(worker, listener, connection, ("127.0.0.1", 2))
        assert client.recv(1) == b""
    assert used_connections == [connection]
    [response] = writes
    assert response.startswith(b"HTTP/1.1 200 OK")
    assert response.endswith(b"}")


def test_gunicorn_registers_overridden_signal_handlers(worker, monkeypatch):
    handlers = {}
    worker.PIPE = [0, 0]
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    monkeypatch.setattr(signal, "siginterrupt", lambda *_: None)
    monkeypatch.setattr(signal, "set_wakeup_fd", lambda *_: None)
    worker.init_signals()
    assert handlers[signal.SIGTERM].__func__ is Worker.handle_exit
    assert handlers[signal.SIGINT].__func__ is handlers[signal.SIGQUIT].__func__ is Worker.handle_quit
    assert handlers[signal.SIGABRT].__func__ is Worker.handle_abort
