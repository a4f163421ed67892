"""One rank of a gang. It exits once all ranks have contacted rank 0 and a test has sent "end"."""

import contextlib
import os
import signal
import socket
import sys
import time

PORT = 7000


def run_leader(size: int) -> None:
    joined_ranks, notified_ranks, is_end_requested = {"0"}, {"0"}, False
    with socket.create_server(("", PORT)) as server:
        while len(notified_ranks) < size:
            with server.accept()[0] as peer, contextlib.suppress(OSError):
                message = peer.recv(16).decode()
                if message.isdecimal():
                    joined_ranks.add(message)
                is_end_requested |= message == "end"
                should_end = is_end_requested and len(joined_ranks) == size
                peer.sendall(b"end" if should_end else b"%d" % len(joined_ranks))
                if should_end and message.isdecimal():
                    notified_ranks.add(message)


def query_leader(host: str, message: str) -> str | None:
    """Send `message` to rank 0. Return the count of joined ranks, "end", or None on a socket error."""
    with contextlib.suppress(OSError), socket.create_connection((host, PORT), timeout=2) as leader:
        leader.sendall(message.encode())
        return leader.recv(16).decode()
    return None


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    if (own_rank := os.environ["JOB_COMPLETION_INDEX"]) == "0":
        run_leader(int(os.environ["SIZE"]))
    else:
        while query_leader(os.environ["LEADER"], own_rank) != "end":
            time.sleep(0.5)
