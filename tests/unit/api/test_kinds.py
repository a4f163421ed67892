"""Each kind's size and quorum through `muster review`, from its manifest and from its pods."""

import json
from pathlib import Path

import jsonpatch
import pytest
import yaml
from click.testing import CliRunner

from tests.kinds import children, manifests
from tests.kinds.cases import (
    CASES,
    FLUENCE_CASES,
    FLUENCE_POD_FIELDS,
    FOREIGN_MANAGER_TEMPLATES,
    MIN_MEMBERS_ALL,
    NATIVE_GROUP_TEMPLATES,
)
from tests.kinds.children import build_object_tree, with_server_fields
from webhook.cli import main

ALL_CASES = CASES | {f"fluence-{name}": case for name, case in FLUENCE_CASES.items()}
EXAMPLES = Path(__file__).parents[3] / "examples" / "workloads"
GATE = {"name": "muster.dev/gang"}
POD_GROUP = "scheduling.x-k8s.io/pod-group"


def run_review(*arguments):
    result = CliRunner().invoke(main, ["review", "-o", "json", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture
def review(tmp_path):
    """A function that returns the review rows of `objects`, each with the patched object in `result`."""

    def review_objects(objects, existing=(), policy=None):
        metadata = {"name": "team", "labels": {"muster.dev/enabled": "true"}}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        (tmp_path / "existing.yaml").write_text(yaml.safe_dump_all([namespace, *existing]))
        (tmp_path / "new.yaml").write_text(yaml.safe_dump_all(objects))
        rows = run_review(
            tmp_path / "new.yaml",
            "--objects",
            tmp_path / "existing.yaml",
            "--policy",
            json.dumps(policy or {}),
        )
        pairs = zip(objects, rows, strict=True)
        return [{**row, "result": jsonpatch.apply_patch(obj, row["patch"])} for obj, row in pairs]

    return review_objects


@pytest.fixture
def admit(review):
    """A function that returns the review rows of the pods in `objects`."""
    return lambda objects, **options: review(
        [obj for obj in objects if obj["kind"] == "Pod"], objects, **options
    )


def is_gated(row):
    return GATE in row["result"]["spec"].get("schedulingGates", [])


def get_labels(row):
    return row["result"]["metadata"]["labels"]


def get_group_names(rows):
    return {get_labels(row)["muster.dev/group"] for row in rows}


@pytest.mark.parametrize("case", ALL_CASES.values(), ids=ALL_CASES)
def test_manifest_gives_size_and_quorum(review, case):
    [row] = review([with_server_fields(case.manifest)])
    assert (row["size"], row["quorum"], row["allowed"]) == (case.size, case.quorum, True)
    assert row["result"]["spec"] == case.manifest["spec"]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_first_pods_can_reach_the_quorum(admit, case):
    rows = admit(build_object_tree(case.manifest))
    assert {(row["size"], row["quorum"], is_gated(row)) for row in rows} == {
        (case.size, case.quorum, case.quorum > 1)
    }
    assert {get_labels(row)["muster.dev/group-size"] for row in rows} == {str(case.size)}
    assert len(get_group_names(rows)) == case.group_count
    for group in get_group_names(rows):
        assert sum(row["group"] == group for row in rows) >= case.quorum


@pytest.mark.parametrize("name", ["jobset-in-order", "jobset-depends-on"])
def test_later_jobset_stage_joins_the_group(admit, name):
    objects = build_object_tree(CASES[name].manifest)
    for job in children.build_jobset_jobs(objects[0], objects[0]["spec"]["replicatedJobs"][1:2]):
        objects += build_object_tree(job)
    rows = admit(objects)
    assert (len(rows), len(get_group_names(rows))) == (CASES[name].size, 1)


def test_late_mpi_launcher_joins_the_group(admit):
    objects = build_object_tree(CASES["mpi-wait-for-workers"].manifest)
    rows = admit(objects + build_object_tree(children.build_mpi_launcher(objects[0])))
    assert (len(rows), len(get_group_names(rows))) == (4, 1)


def test_jobset_restart_starts_a_new_group(admit):
    jobset = with_server_fields(CASES["jobset"].manifest)
    before, after = (
        get_group_names(admit(build_object_tree({**jobset, "status": {"restarts": restart_count}})))
        for restart_count in (0, 1)
    )
    assert len(before) == len(after) == 1
    assert before != after


def test_lws_revision_starts_a_new_group(admit):
    lws = with_server_fields(CASES["lws"].manifest)
    old, new = (
        get_group_names(admit([lws, *build_object_tree(*children.build_lws_leaders(lws, revision), lws)]))
        for revision in ("old", "new")
    )
    assert len(old) == len(new) == 1
    assert old != new


def test_lws_group_ignores_labels_from_lws_webhook(admit):
    objects = build_object_tree(CASES["lws"].manifest)
    added = {children.LWS_PREFIX + "group-index": "0"}
    labelled = [children.with_metadata(obj, added) if obj["kind"] == "Pod" else obj for obj in objects]
    assert get_group_names(admit(labelled)) == get_group_names(admit(objects))


@pytest.mark.parametrize(
    ("build_job", "owner"),
    [(children.build_ray_submitter, 0), (children.build_ray_cleanup_job, 1)],
    ids=["submitter", "clean-up"],
)
def test_ray_helper_pod_is_not_a_member(admit, build_job, owner):
    cluster = build_object_tree(children.with_metadata(CASES["rayjob"].manifest, MIN_MEMBERS_ALL))
    *members, helper = admit(cluster + build_object_tree(build_job(cluster[owner])))
    assert (helper["size"], helper["quorum"], is_gated(helper)) == (1, 1, False)
    assert get_group_names([helper]).isdisjoint(get_group_names(members))


def test_spark_executor_joins_driver_group_ungated(admit):
    application, driver = build_object_tree(children.with_metadata(CASES["spark"].manifest, MIN_MEMBERS_ALL))
    rows = admit(
        [application, driver, with_server_fields(children.build_spark_executor(application, driver))]
    )
    assert len(get_group_names(rows)) == 1
    assert [is_gated(row) for row in rows] == [False, False]


def test_custom_kind_requires_a_policy_entry(admit):
    objects = build_object_tree(manifests.build_simulation({"solver": 3, "mesh": 1}))
    assert {(row["size"], is_gated(row)) for row in admit(objects)} == {(1, False)}
    rows = admit(objects, policy={"kinds": [manifests.SIMULATION_KIND]})
    assert {(row["size"], row["quorum"], is_gated(row)) for row in rows} == {(4, 4, True)}


@pytest.mark.parametrize("case", FLUENCE_CASES.values(), ids=FLUENCE_CASES)
def test_fluence_pods_get_fluence_labels(admit, case):
    rows = admit(build_object_tree(case.manifest))
    assert {(row["size"], is_gated(row)) for row in rows} == {(case.size, False)}
    assert {get_labels(row)[POD_GROUP] for row in rows} == get_group_names(rows)
    assert {get_labels(row)["fluence.group-size"] for row in rows} == {str(case.size)}


def test_fluence_labels_name_a_group(admit):
    named = {POD_GROUP: "solver", "fluence.group-size": "2"}
    rows = admit(
        [with_server_fields(manifests.build_pod(name, named, **FLUENCE_POD_FIELDS)) for name in "ab"]
    )
    assert {(row["group"], row["size"], row["quorum"], is_gated(row)) for row in rows} == {
        ("solver", 2, 2, False)
    }


def test_scheduler_map_selects_the_integration(admit):
    objects = build_object_tree(manifests.build_job(2, {"schedulerName": "batch"}))
    assert [row["quorum"] for row in admit(objects)] == [1, 1]
    for row in admit(objects, policy={"schedulers": {"batch": "volcano"}}):
        assert row["result"]["metadata"]["annotations"]["scheduling.k8s.io/group-name"] == row["group"]
        assert (row["quorum"], is_gated(row)) == (2, False)


@pytest.mark.parametrize(
    "template_fields",
    (FOREIGN_MANAGER_TEMPLATES | NATIVE_GROUP_TEMPLATES).values(),
    ids=FOREIGN_MANAGER_TEMPLATES | NATIVE_GROUP_TEMPLATES,
)
def test_foreign_pod_keeps_metadata_and_is_not_gated(admit, template_fields):
    objects = build_object_tree(manifests.build_job(2, template_fields, labels=MIN_MEMBERS_ALL))
    for pod, row in zip(objects[1:], admit(objects), strict=True):
        assert row["result"]["spec"] == pod["spec"]
        for field in ("labels", "annotations"):
            assert template_fields.get(field, {}).items() <= row["result"]["metadata"][field].items()


def test_kueue_label_on_top_owner_disables_gating(admit):
    jobset = children.with_metadata(CASES["jobset"].manifest, {"kueue.x-k8s.io/queue-name": "research"})
    assert [is_gated(row) for row in admit(build_object_tree(jobset))] == [False] * 6


@pytest.mark.parametrize(
    ("name", "size", "quorum"),
    [
        ("jobset", 5, 5),
        ("leaderworkerset", 4, 4),
        ("pytorchjob", 4, 2),
        ("raycluster", 5, 3),
        ("volcano", 4, 4),
    ],
)
def test_example_has_expected_size_and_quorum(name, size, quorum):
    [row] = run_review(EXAMPLES / f"{name}.yaml")
    assert (row["size"], row["quorum"]) == (size, quorum)
