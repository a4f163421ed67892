"""The private temporary directory that a server's processes share. It contains the serving key."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_DIRECTORY_PREFIX = "muster-"
_LOCK_FILE = "server.lock"


@contextmanager
def create_runtime_directory() -> Iterator[Path]:
    """Yield a new directory, which is locked during the block and removed after it."""
    _remove_stale_directories()
    directory, master_pid = Path(tempfile.mkdtemp(prefix=_DIRECTORY_PREFIX)), os.getpid()
    try:
        # Children inherit the lock, so it is released only when all the server's processes have exited.
        with open(directory / "starting", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # Rename only after locking, or a concurrently starting server would remove the directory.
            Path(lock.name).rename(directory / _LOCK_FILE)
            yield directory
    finally:
        # Forked children also unwind through this block.
        if os.getpid() == master_pid:
            shutil.rmtree(directory, ignore_errors=True)


def _remove_stale_directories() -> None:
    """Remove the directories of killed servers, which persist because a volume outlives its container."""
    for directory in Path(tempfile.gettempdir()).glob(f"{_DIRECTORY_PREFIX}*"):
        with suppress(OSError):
            if directory.lstat().st_uid == os.getuid():
                with open(directory / _LOCK_FILE) as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(directory)
