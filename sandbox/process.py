"""Child processes, temporary directories and ports that do not outlive the process that created them."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

_allocated_ports = set()


def find_free_port(host="127.0.0.1"):
    """Return an unused port below the ephemeral range, so that no outgoing connection can take it."""
    for _ in range(100):
        port = 15000 + secrets.randbelow(17000)
        with socket.socket() as probe_socket, contextlib.suppress(OSError):
            probe_socket.bind((host, port))
            if port not in _allocated_ports:
                _allocated_ports.add(port)
                return port
    raise OSError(f"no free port on {host}")


def spawn_cleanup_process(script, argument):
    """Start a shell that runs `script`, with `argument` as $1, when its stdin closes.

    Its stdin also closes if this process is killed with SIGKILL.
    """
    return subprocess.Popen(
        ["sh", "-c", f"read _; {script}", "sh", str(argument)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


@contextlib.contextmanager
def create_temporary_directory():
    """Yield a temporary directory, under /dev/shm if that exists."""
    directory = tempfile.mkdtemp(prefix="muster-", dir="/dev/shm" if os.path.isdir("/dev/shm") else None)
    with spawn_cleanup_process('rm -rf "$1" || { sleep 1; rm -rf "$1"; }', directory):
        yield Path(directory)


class Process:
    """Runs `command` in a new process group, and appends its output to the file `log`."""

    def __init__(self, command, log, env=None, cwd=None):
        self.log = Path(log)
        with open(log, "ab") as output:
            self._child = subprocess.Popen(
                [str(argument) for argument in command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                cwd=cwd,
                start_new_session=True,
            )
        self.pid = self._child.pid
        self._cleanup_process = spawn_cleanup_process('kill -s KILL -- "-$1"', self.pid)

    @property
    def alive(self):
        return self._child.poll() is None

    def check_running(self):
        """Raise RuntimeError with the tail of the log if the process has exited."""
        if not self.alive:
            tail = self.log.read_text(errors="replace")[-4000:]
            raise RuntimeError(f"{self._child.args[0]} exited with {self._child.returncode}:\n{tail}")

    def signal_process_group(self, signal_number):
        os.killpg(self.pid, signal_number)

    def terminate(self):
        """Send SIGTERM to the group leader only, as a container runtime does."""
        self._child.send_signal(signal.SIGTERM)

    def wait(self, timeout):
        """Wait up to `timeout` seconds for the process, kill its group, and return its exit code."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(timeout)
        return self.kill()

    def kill(self):
        """Send SIGKILL to the process group, and return the exit code."""
        self._cleanup_process.stdin.close()
        self._cleanup_process.wait()
        return self._child.wait()
