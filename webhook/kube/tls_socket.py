"""A TLS socket whose errors do not leak to other connections.

OpenSSL has one error queue per thread, which all greenlets share. CPython leaves EPIPE in that queue, and
then raises it on every other connection that would block (python/cpython#148594).
"""

import ssl
from contextlib import suppress
from typing import Any

_DUMMY_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _clear_error_queue() -> None:
    # `ssl` does not expose ERR_clear_error, but calls it when it rejects a cipher list.
    with suppress(ssl.SSLError):
        _DUMMY_CONTEXT.set_ciphers("")


class TlsSocket(ssl.SSLSocket):
    """A value for `SSLContext.sslsocket_class`. All other read and write methods call the ones below."""

    def do_handshake(self, *args: Any) -> None:
        try:
            super().do_handshake(*args)
        finally:
            # The handshake succeeds even if its last write fails.
            _clear_error_queue()

    def read(self, *args: Any) -> bytes:
        try:
            return super().read(*args)
        except OSError:
            _clear_error_queue()
            raise

    def send(self, *args: Any, **options: Any) -> int:
        try:
            return super().send(*args, **options)
        except OSError:
            _clear_error_queue()
            raise
