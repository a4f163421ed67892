"""`muster review`: input formats, owner lookup, errors and exit codes."""

import json

import pytest
import yaml
from click.testing import CliRunner

from sandbox.manifests import build_job, build_namespace, build_pod_template, build_provisioning_request
from tests.support.reviews import build_pod_from_template, build_review, with_uid
from webhook.cli import main

JOB = build_job("train", 4, settings={"min-members": "all"})
YAML = yaml.safe_dump(JOB)
CONFIG_MAP = "---\napiVersion: v1\nkind: ConfigMap\nmetadata: {name: c}\ndata: "


def with_metadata(line):
    return YAML.replace("  name: train\n", f"  name: train\n  {line}\n")


FILES = {
    "plain.yaml": YAML,
    "plain.json": json.dumps(JOB, indent="\t"),
    "bom.json": "\ufeff" + json.dumps(JOB),
    "escapes.json": json.dumps(JOB | {"note": "\U0001f680"}),
    "array.json": json.dumps([JOB]),
    "review.json": json.dumps(build_review(JOB)),
    "bom-crlf.yaml": "\ufeff" + YAML.replace("\n", "\r\n"),
    "powershell.yaml": YAML.encode("utf-16"),
    "helm.yaml": f"---\n# Source: c/empty.yaml\n---\n# Source: c/job.yaml\n{YAML}---\n",
    "helm-empty-namespace.yaml": with_metadata("namespace:"),
    "helm-empty-labels.yaml": with_metadata("labels:"),
    "helm-empty-label-value.yaml": with_metadata("labels: {version: }"),
    "get.yaml": with_metadata("creationTimestamp: 2027-01-02T03:04:05Z") + "status: {active: 4}\n",
    "list.yaml": yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [JOB]}),
    "typed-list.json": json.dumps(
        {
            "apiVersion": "batch/v1",
            "kind": "JobList",
            "items": [{key: JOB[key] for key in ("metadata", "spec")}],
        }
    ),
    "anchors.yaml": with_metadata("labels: &shared {a: b}") + "note: {<<: *shared}\n",
    "number-keys.yaml": YAML + CONFIG_MAP + "{9000: web}\n",
    "boolean-keys.yaml": YAML + CONFIG_MAP + "{on: push}\n",
}


@pytest.fixture
def muster(tmp_path, monkeypatch):
    """A function that writes `files` to a temporary working directory and runs the CLI there."""
    monkeypatch.chdir(tmp_path)

    def run_muster(*arguments, files=None, stdin=None):
        for name, content in (files or {}).items():
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return CliRunner().invoke(main, arguments, input=stdin, catch_exceptions=False)

    return run_muster


@pytest.mark.parametrize("piped", [False, True], ids=["file", "piped"])
@pytest.mark.parametrize("name", FILES)
def test_supported_file_formats_are_parsed(muster, name, piped):
    result = muster("review", "-o", "json", "-" if piped else name, files=FILES, stdin=FILES[name])
    assert result.exit_code == 0, result.output
    row = json.loads(result.stdout)[0]
    assert (row["name"], row["size"], row["quorum"], row["allowed"]) == ("train", 4, 4, True)


def test_denial_exits_1_and_reports_remaining_objects(muster):
    result = muster(
        "review", "-", stdin=yaml.safe_dump_all([build_job("bad", settings={"group-size": 0}), JOB])
    )
    assert result.exit_code == 1
    assert "Job default/bad: denied: muster.dev/group-size is '0'" in result.stdout
    assert "group train-<hash>, size 4, quorum 4" in result.stdout


def test_objects_flag_supplies_templates_and_owners(muster):
    owner = with_uid(JOB)
    files = {
        "existing.yaml": yaml.safe_dump_all([owner, build_pod_template("t")]),
        "new.yaml": yaml.safe_dump_all(
            [build_pod_from_template(owner), build_provisioning_request("r", ["t"])]
        ),
    }
    without_objects, with_objects = (
        muster("review", "new.yaml", files=files),
        muster("review", "new.yaml", "--objects", "."),
    )
    assert (without_objects.exit_code, with_objects.exit_code) == (1, 0)
    assert "Job train, is not in these files" in without_objects.stdout
    assert "size 4, quorum 4" in with_objects.stdout


def test_disabled_namespace_is_reported(muster):
    objects = [
        build_namespace("plain", enabled=False),
        build_job(namespace="plain", settings={"group-size": 0}),
    ]
    result = muster("review", "-", stdin=yaml.safe_dump_all(objects))
    assert result.exit_code == 0
    assert "muster.dev/enabled=true" in result.stdout


INVALID_FILES = {
    "syntax.yaml": ("a: [1\nb: 2", "line 2"),
    "syntax.json": ('{"a": }', "line 1"),
    "values.yaml": (YAML + "---\nreplicas: 3\n", "document 2: not a Kubernetes object"),
    "unquoted.yaml": (with_metadata("labels: {muster.dev/min-members: 4}"), "quotes"),
    "binary.yaml": (b"\x00\xff\x00", "character"),
    "deep.yaml": ("[" * 500, "nested"),
    "deep.json": ("[" * 200_000, "nested"),
    "cycle.yaml": ("&a [*a]", "aliases"),
    "tag.yaml": ("a: !Ref b", "!Ref"),
    "review.yaml": ("apiVersion: admission.k8s.io/v1\nkind: AdmissionReview\n", "`request`"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_exits_2_with_name_and_cause(muster, name):
    content, expected_text = INVALID_FILES[name]
    result = muster("review", name, files={name: content})
    assert (result.exit_code, result.stdout) == (2, "")
    assert name in result.stderr
    assert expected_text in result.stderr


def test_invalid_owner_error_names_the_owner_file(muster):
    owner = with_uid(build_job(labels={"version": 2}))
    files = {"owner.json": json.dumps(owner), "pod.json": json.dumps(build_pod_from_template(owner))}
    result = muster("review", "pod.json", "--objects", "owner.json", files=files)
    assert result.exit_code == 2
    assert "owner.json" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["absent.yaml"], "absent.yaml"),
        (["-", "--policy", "{"], "--policy"),
        (["-", "--policy", '{"default": {}}'], "`default`"),
        (["-", "--policy", '{"passAfter": "1w"}'], "passAfter"),
        (["-", "--policy", '{"defaults": {"on-time-limit": "kill"}}'], "suspend, fail or requeue"),
        (["-", "--policy", '{"defaults": {"group": "g"}}'], "muster.dev/group"),
    ],
)
def test_invalid_argument_exits_2_and_is_named(muster, arguments, expected_text):
    result = muster("review", *arguments, stdin=YAML)
    assert result.exit_code == 2
    assert expected_text in result.stderr
