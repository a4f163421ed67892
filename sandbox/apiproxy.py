"""A loopback proxy between muster and the API server that injects faults into matching requests.

    with ApiProxy(control_plane) as proxy, Installation(control_plane, server=proxy.url):
        with proxy.fail_requests(r"GET .*/jobs/"), proxy.stall_requests(r"/jobs\\?.*watch"):
            ...

Each `pattern` is a regular expression that is searched for in the request line, "METHOD /path?query".
"""

import contextlib
import http.client
import http.server
import json
import re
import socket
import ssl
import threading
from dataclasses import dataclass


@dataclass
class RecordedRequest:
    request_line: str
    body: bytes
    # Whether the response was 410 Gone, which a watch receives as an event in a 200 stream.
    expired: bool = False


class ApiProxy:
    """A context manager that serves at `url` with the API server's certificate.

    `recorded_requests` lists every request received so far.
    """

    def __init__(self, control_plane):
        self.recorded_requests = []
        self._control_plane, self._faults, self._open_requests = control_plane, [], {}
        self._client_context = ssl.create_default_context(cafile=control_plane.ca_file)
        self._client_context.verify_flags &= ~ssl.VERIFY_X509_STRICT

    def __enter__(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._control_plane.ca_file, self._control_plane.ca_file.with_suffix(".key"))
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.socket = context.wrap_socket(
            self._server.socket, server_side=True, do_handshake_on_connect=False
        )
        self._server.proxy = self
        self.url = f"https://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, name="api-proxy", daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self.close_watches()

    def list_requests(self, pattern, start_index=0):
        return [
            request
            for request in self.recorded_requests[start_index:]
            if re.search(pattern, request.request_line)
        ]

    def fail_requests(self, pattern):
        """Return a context that closes matching watches and fails matching requests with status 500."""
        return self._inject_fault(pattern, should_fail=True)

    def stall_requests(self, pattern):
        """Return a context that closes matching watches and blocks matching requests until it exits."""
        return self._inject_fault(pattern, should_fail=False)

    @contextlib.contextmanager
    def _inject_fault(self, pattern, should_fail):
        fault = (pattern, should_fail, threading.Event())
        self._faults.append(fault)
        self.close_watches(pattern)
        try:
            yield
        finally:
            self._faults.remove(fault)
            fault[2].set()

    def close_watches(self, pattern=""):
        for upstream, request_line in self._open_requests.copy().items():
            if "watch=" in request_line and re.search(pattern, request_line):
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(upstream, socket.SHUT_RDWR)

    def handle_request(self, handler, request):
        """Respond to `request` through `handler`. Override it to inject other faults."""
        self.recorded_requests.append(request)
        for pattern, should_fail, cleared in self._faults.copy():
            if re.search(pattern, request.request_line):
                if should_fail:
                    return handler.send_error_status(500)
                cleared.wait()
        with self.forward_request(handler, request) as response:
            return handler.send_chunked_response(*response)

    @contextlib.contextmanager
    def forward_request(self, handler, request):
        """Send `request` to the API server, and yield the response's (status, headers, chunks)."""
        if handler.upstream is None:
            handler.upstream = http.client.HTTPSConnection(
                "127.0.0.1", self._control_plane.port, context=self._client_context
            )
        handler.upstream.request(handler.command, handler.path, request.body or None, dict(handler.headers))
        upstream_socket = handler.upstream.sock
        self._open_requests[upstream_socket] = request.request_line
        # A fault injected before the request was registered above has not closed it.
        for pattern, _, _ in self._faults.copy():
            self.close_watches(pattern)
        try:
            with handler.upstream.getresponse() as response:
                yield response.status, response.headers, _iter_chunks(response, request)
        finally:
            del self._open_requests[upstream_socket]
            # A watch may have been interrupted, which leaves the connection unusable.
            if "watch=" in request.request_line:
                handler.upstream.close()


def _iter_chunks(response, request):
    with contextlib.suppress(OSError, http.client.HTTPException):
        while chunk := response.read1(65536):
            request.expired |= b'"code":410' in chunk
            yield chunk


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    upstream = None

    def handle(self):
        with contextlib.suppress(OSError, http.client.HTTPException):
            super().handle()
        if self.upstream:
            self.upstream.close()

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.proxy.handle_request(self, RecordedRequest(f"{self.command} {self.path}", body))

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def send_error_status(self, code):
        status = {"kind": "Status", "status": "Failure", "code": code, "message": "injected"}
        headers = {"Content-Type": "application/json"} | ({"Retry-After": "1"} if code == 429 else {})
        self.send_chunked_response(code, headers, [json.dumps(status).encode()])

    def send_chunked_response(self, status, headers, chunks):
        self.send_response_only(status)
        for name in ("Content-Type", "Content-Encoding", "Retry-After"):
            if name in headers:
                self.send_header(name, headers[name])
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")
