"""The README's commands and the examples work as written."""

import base64
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox.api import wait_until
from sandbox.process import find_free_port

ROOT = Path(__file__).parents[1]
BLOCKS = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
COMMANDS = [line for block in BLOCKS for line in block.splitlines()]
DOCUMENTS = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_readme_commands(prefix):
    return [command for command in COMMANDS if command.startswith(prefix)]


def run_shell(command, directory):
    return subprocess.run(command, shell=True, cwd=directory, capture_output=True, text=True, timeout=60)


@pytest.fixture
def checkout(tmp_path):
    """A directory that imitates an installed checkout, so that the real one's certificates are untouched."""
    (tmp_path / ".venv").symlink_to(sys.prefix)
    for name in ("Makefile", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    return tmp_path


def test_make_run_responds_to_curl_commands(checkout):
    port = str(find_free_port())
    environment = os.environ | {"MUSTER_PORT": port, "MUSTER_METRICS_PORT": "0"}
    command = ["make", "--old-file=.venv/installed", "run"]
    with subprocess.Popen(command, cwd=checkout, env=environment, start_new_session=True) as server:
        try:
            lines = [line.replace("8443", port) for line in list_readme_commands("curl")]
            responses = [wait_until(lambda line=line: run_shell(line, checkout).stdout, 30) for line in lines]
        finally:
            os.killpg(server.pid, signal.SIGTERM)
    pod_response, provisioning_response = (json.loads(response)["response"] for response in responses)
    values = [operation["value"] for operation in json.loads(base64.b64decode(pod_response["patch"]))]
    assert "4" in values
    assert [{"name": "muster.dev/gang"}] in values
    assert provisioning_response["status"]["message"] in (ROOT / "docs/provisioning.md").read_text()


def test_review_command_prints_gang(checkout):
    (command,) = list_readme_commands(".venv/bin/muster")
    assert "size 4, quorum 4" in run_shell(command, checkout).stdout


@pytest.mark.parametrize("example", sorted((ROOT / "examples").rglob("*.yaml")), ids=lambda path: path.name)
def test_example_is_allowed_without_warnings(checkout, example):
    rows = json.loads(run_shell(f".venv/bin/muster review -o json '{example}'", checkout).stdout)
    assert {(row["allowed"], *row["warnings"]) for row in rows} == {(True,)}


@pytest.mark.parametrize("document", DOCUMENTS, ids=lambda path: path.name)
def test_links_and_make_targets_exist(document):
    text = document.read_text()
    links = re.findall(r"\]\((?!https:)([^)#]+)", text)
    assert [link for link in links if not (document.parent / link).exists()] == []
    targets = re.findall(r"^([a-z0-9]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([a-z0-9]+)", text, re.MULTILINE)) <= set(targets)
