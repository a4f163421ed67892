"""A loopback proxy that injects faults between a replica and the sandbox's API server."""

import collections
import time

from sandbox.apiproxy import ApiProxy

# The fault in which the request is forwarded but its response is replaced by status 500.
LOST_RESPONSE = "lost"


class FaultProxy(ApiProxy):
    """`fault_counts` has the number of requests that were failed with each fault."""

    def __init__(self, control_plane, rng):
        super().__init__(control_plane)
        self.fault_counts = collections.Counter()
        self._rng, self._stall_deadline, self._active_fault = rng, 0, (None, 0, 0)

    def inject_fault(self, fault, probability, seconds):
        """For `seconds`, fail each request with `probability`.

        `fault` is an HTTP status or `LOST_RESPONSE`. Status 409 and `LOST_RESPONSE` apply only to writes.
        """
        self._active_fault = fault, probability, time.monotonic() + seconds

    def stall_traffic(self, seconds):
        """Delay all requests, responses and watch events until `seconds` from now. None is dropped."""
        self._stall_deadline = time.monotonic() + seconds

    def handle_request(self, handler, request):
        self._wait_while_stalled()
        fault = self._choose_fault(handler.command)
        if fault not in (None, LOST_RESPONSE):
            return handler.send_error_status(fault)
        with self.forward_request(handler, request) as (status, headers, chunks):
            if fault is None:
                return handler.send_chunked_response(status, headers, self._stall_chunks(chunks))
            list(chunks)
        return handler.send_error_status(500)

    def _wait_while_stalled(self):
        time.sleep(max(0, self._stall_deadline - time.monotonic()))

    def _stall_chunks(self, chunks):
        for chunk in chunks:
            self._wait_while_stalled()
            yield chunk

    def _choose_fault(self, method):
        fault, probability, deadline = self._active_fault
        is_exempt = time.monotonic() > deadline or (method == "GET" and fault in (409, LOST_RESPONSE))
        if is_exempt or self._rng.random() > probability:
            return None
        self.fault_counts[fault] += 1
        return fault
