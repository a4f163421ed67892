"""Limits a port's open connections by eviction, so that a new client never waits."""

import logging
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from gevent import socket

log = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 10


class ConnectionLimiter:
    """At `max_connections`, each new connection evicts the least recently used one."""

    def __init__(self, port_name: str, max_connections: int) -> None:
        self._port_name, self._max_connections, self._next_log_at = port_name, max_connections, 0.0
        # Two LRU lists, so that clients that send no request cannot evict the API server's connections.
        self._unused: OrderedDict[Any, None] = OrderedDict()
        self._used: OrderedDict[Any, None] = OrderedDict()

    @contextmanager
    def track_connection(self, connection: Any) -> Iterator[None]:
        if len(self._unused) + len(self._used) >= self._max_connections:
            self._evict_connection()
        self._unused[connection] = None
        try:
            yield
        finally:
            self._unused.pop(connection, None)
            self._used.pop(connection, None)

    def mark_used(self, connection: Any) -> None:
        if connection in self._used:
            self._used.move_to_end(connection)
        elif connection in self._unused:
            self._used[connection] = self._unused.pop(connection)

    def close_all(self) -> None:
        for connection in (*self._unused, *self._used):
            _shutdown_connection(connection)

    def _evict_connection(self) -> None:
        # A quarter of the limit is reserved for new clients, which need time to complete the handshake.
        candidates = self._unused if len(self._unused) > self._max_connections // 4 else self._used
        connection, _ = candidates.popitem(last=False)
        _shutdown_connection(connection)
        if (now := time.monotonic()) >= self._next_log_at:
            self._next_log_at = now + _LOG_INTERVAL_SECONDS
            fields = {"port": self._port_name, "limit": self._max_connections}
            log.warning("too many connections, closing the least recently used", extra=fields)


def _shutdown_connection(connection: Any) -> None:
    """Shut down a duplicate descriptor, so that the reader of `connection` gets EOF and closes it."""
    with (
        suppress(OSError),
        socket.fromfd(connection.fileno(), connection.family, connection.type) as duplicate,
    ):
        duplicate.shutdown(socket.SHUT_RDWR)
