"""The source of the previous release, for upgrades and comparisons."""

import subprocess
import tempfile
from pathlib import Path

from sandbox.binaries import CACHE, ROOT

COMMIT = "5b19ad7"


def is_available():
    """Return whether `COMMIT` exists, which it does not in a shallow clone or a source archive."""
    command = ["git", "cat-file", "-e", f"{COMMIT}^{{commit}}"]
    return subprocess.run(command, cwd=ROOT, stderr=subprocess.DEVNULL).returncode == 0


def extract_source(commit=COMMIT):
    """Return a directory with the source at `commit`, extracting it on first use."""
    source_directory = CACHE / commit
    if not source_directory.exists():
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, stdout=subprocess.PIPE)
        CACHE.mkdir(parents=True, exist_ok=True)
        temporary_directory = Path(tempfile.mkdtemp(dir=CACHE))
        subprocess.run(["tar", "-x"], cwd=temporary_directory, check=True, input=archive.stdout)
        temporary_directory.rename(source_directory)
    return source_directory
