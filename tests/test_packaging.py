"""muster works when it is installed outside its checkout."""

import base64
import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import urllib3

from sandbox import manifests
from sandbox.api import wait_until
from sandbox.binaries import ROOT
from sandbox.process import Process, find_free_port


def run_command(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_wheel(directory):
    run_command(sys.executable, "-m", "build", "--wheel", f"--outdir={directory}", ROOT, cwd=directory)
    return next(directory.glob("*.whl"))


def create_git_repository(directory):
    """Commit the working tree, including uncommitted files, to a new repository; return its pip URL."""
    repository = directory / "muster.git"
    git = ["git", f"--git-dir={repository}", f"--work-tree={ROOT}", "-c", "commit.gpgsign=false"]
    run_command("git", "init", "--bare", repository, cwd=directory)
    run_command(*git, "add", ".", cwd=ROOT)
    run_command(
        *git, "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-mtest", cwd=ROOT
    )
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("build_source", [build_wheel, create_git_repository])
def test_installed_command_responds_to_review(build_source, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    python, muster = (tmp_path / "venv" / "bin" / name for name in ("python", "muster"))
    pip = [sys.executable, "-m", "pip", f"--python={python}"]
    # Install only the declared dependencies, so that an undeclared one fails the test.
    run_command(
        *pip,
        "install",
        "--no-compile",
        "-c",
        ROOT / "requirements.lock",
        build_source(tmp_path),
        cwd=tmp_path,
    )
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    location = run_command(python, "-c", "import webhook; print(webhook.__file__)", cwd=tmp_path)
    assert Path(location).is_relative_to(packages)

    run_command(muster, "certs", cwd=tmp_path)
    port, pod = find_free_port(), manifests.build_pod(settings={"group": "team", "group-size": 2})
    kind = {"group": "", "version": "v1", "kind": "Pod"}
    request = {"uid": "1", "kind": kind, "operation": "CREATE", "namespace": "default", "object": pod}
    review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}
    command = [muster, "serve", "--cert-dir=certs", f"--port={port}", "--metrics-port=0"]
    server = Process(command, tmp_path / "log", env={"PATH": os.environ["PATH"]}, cwd=tmp_path)
    try:
        with urllib3.HTTPSConnectionPool("127.0.0.1", port, ca_certs=str(tmp_path / "certs/ca.crt")) as pool:
            response = wait_until(
                lambda: server.check_running() or pool.request("POST", "/mutate", json=review)
            )
    finally:
        server.kill()

    patch = json.loads(base64.b64decode(response.json()["response"]["patch"]))
    assert {"op": "add", "path": "/spec/schedulingGates", "value": [{"name": "muster.dev/gang"}]} in patch
