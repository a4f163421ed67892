"""gunicorn's child processes. The master replaces a child that exits or misses its heartbeat."""

import gc
import os
import time
from types import SimpleNamespace
from typing import Any

import gevent
from gevent import socket
from gunicorn.workers.ggevent import GeventWorker

from webhook.server.background import BackgroundTasks
from webhook.server.connections import ConnectionLimiter

# More than the requests that three API servers have in flight, and below a limit of 1,024 open files.
MAX_CONNECTIONS = 800
_HANDSHAKE_TIMEOUT_SECONDS = 10
# Longer than any review takes. The connection of a client that stalls during a request is closed.
_REQUEST_TIMEOUT_SECONDS = 30
# Keeps the master from forking in a tight loop if a background task fails immediately.
_MIN_UPTIME_SECONDS = 1
_POLL_INTERVAL_SECONDS = 0.25


class _BufferedSocket:
    """Coalesces gunicorn's writes of the headers and the body, which saves a TLS record and a system call."""

    def __init__(self, connection: Any) -> None:
        self._connection, self._chunks = connection, list[bytes]()
        self.sendall = self._chunks.append

    def flush(self) -> None:
        # One `send` nearly always suffices, and gevent's `sendall` would make an extra system call first.
        if (data := b"".join(self._chunks)) and (sent_bytes := self._connection.send(data)) < len(data):
            self._connection.sendall(data[sent_bytes:])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)


class Worker(GeventWorker):  # type: ignore[misc]
    """An admission worker, or the background process if the master sets `is_background` before the fork."""

    is_background = False
    is_draining = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._limiter = ConnectionLimiter("https", MAX_CONNECTIONS)
        self._active_requests: set[Any] = set()

    def run(self) -> None:
        if self.is_background:
            self._run_background()
            return
        # gunicorn's `run` would also wait for idle connections, which the API server keeps open for 90 s.
        server_greenlet = gevent.spawn(super().run)
        while (self.alive or self._active_requests) and not server_greenlet.ready():
            server_greenlet.join(_POLL_INTERVAL_SECONDS)
        # A review sent on an idle connection during interpreter shutdown would be lost.
        self._limiter.close_all()

    def _run_background(self) -> None:
        for listener in self.sockets:
            listener.close()
        # Admission has priority on a shared core.
        os.nice(5)
        # At the default threshold, one scheduling cycle triggers a full collection, which scans all caches.
        gc.set_threshold(50_000)
        earliest_exit_at, server = time.monotonic() + _MIN_UPTIME_SECONDS, self.app
        tasks = BackgroundTasks(
            options=server.options,
            runtime_directory=server.runtime_directory,
            certificate=server.certificate,
            identity=server.identity,
        )
        tasks.start(server.metrics_listener and socket.socket(fileno=server.metrics_listener.detach()))
        while self.alive and not tasks.task_exited.wait(_POLL_INTERVAL_SECONDS):
            self.notify()
            if self.is_draining:
                tasks.stop_leading()
        tasks.stop_leading()
        gevent.sleep(max(0, earliest_exit_at - time.monotonic()) if self.alive else 0)

    def handle_exit(self, _signal: int, _frame: object) -> None:
        """Keep serving for `--drain` while endpoints update: the API server does not retry a failed call."""
        if not self.is_draining:
            self.is_draining = True
            for request in self._active_requests:
                request.force_close()
            gevent.spawn_later(self.app.options.drain, setattr, self, "alive", False)

    def handle_quit(self, _signal: int, _frame: object) -> None:
        """Only set flags: Ctrl-C signals a child twice, and gunicorn's handler would interrupt itself."""
        self.is_draining, self.alive = True, False

    def handle_abort(self, _signal: int, _frame: object) -> None:
        """Exit immediately after a missed heartbeat. A graceful exit would let the greenlets keep running."""
        os._exit(1)

    def handle(self, listener: Any, client: Any, address: Any) -> None:
        # TLS is set up here because gunicorn's gevent worker never reloads its certificate.
        context = self.app.certificate.load_context()
        if context is None:
            return
        try:
            # gunicorn calls `getsockname` after the handshake, when a drain may have closed `listener`.
            listener_address = listener.getsockname()
            client.settimeout(_HANDSHAKE_TIMEOUT_SECONDS)
            connection = context.wrap_socket(client, server_side=True, do_handshake_on_connect=False)
            with connection, self._limiter.track_connection(connection):
                connection.do_handshake()
                super().handle(SimpleNamespace(getsockname=lambda: listener_address), connection, address)
        except OSError as error:
            self.log.debug("TLS handshake failed: %s", error)

    def handle_request(self, listener_name: Any, request: Any, connection: Any, address: Any) -> None:
        connection.settimeout(_REQUEST_TIMEOUT_SECONDS)
        self._limiter.mark_used(connection)
        self._active_requests.add(request)
        if self.is_draining:
            request.force_close()
        buffered_socket = _BufferedSocket(connection)
        try:
            super().handle_request(listener_name, request, buffered_socket, address)
        finally:
            self._active_requests.remove(request)
            buffered_socket.flush()
        connection.settimeout(None)
