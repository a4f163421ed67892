"""A fake kube-proxy: forwards new connections to a Service's cluster IP to a ready replica, round-robin."""

import contextlib
import itertools
import socket
import threading


class ServiceProxy:
    """A connection stays with its replica until either side closes it, and is never retried."""

    def __init__(self, host, port):
        self._listener = socket.create_server((host, port), backlog=1024)
        self._closed = threading.Event()
        self._readiness = {}
        _spawn_thread(self._accept_connections)

    def add(self, replica):
        _spawn_thread(self._poll_readiness, replica)

    def has_endpoint(self, replica):
        return self._readiness.get(replica, False)

    def close(self):
        self._closed.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _poll_readiness(self, replica):
        while not self._closed.is_set():
            self._readiness[replica] = replica.is_ready()
            self._closed.wait(0.25)

    def _accept_connections(self):
        with contextlib.suppress(OSError):
            for connection_index in itertools.count():
                client, _ = self._listener.accept()
                ready_replicas = [
                    replica
                    for replica, is_ready in self._readiness.copy().items()
                    if is_ready and replica.alive
                ]
                if ready_replicas:
                    _spawn_thread(
                        _forward_connection, client, ready_replicas[connection_index % len(ready_replicas)]
                    )
                else:
                    client.close()


def _forward_connection(client, replica):
    with (
        client,
        contextlib.suppress(OSError),
        socket.create_connection((replica.host, replica.port)) as server,
    ):
        for connection in (client, server):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        response_thread = _spawn_thread(_copy_stream, server, client)
        _copy_stream(client, server)
        response_thread.join()


def _copy_stream(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _spawn_thread(target, *args):
    thread = threading.Thread(target=target, args=args, name="service", daemon=True)
    thread.start()
    return thread
