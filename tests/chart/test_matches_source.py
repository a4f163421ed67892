"""Definitions that are duplicated in the chart and the source, and must be equal."""

import msgspec
import pytest
import yaml

from sandbox.binaries import ROOT
from webhook.api import gang
from webhook.api.kinds import BUILT_IN_KINDS, POD
from webhook.api.policy import parse_policy


@pytest.mark.parametrize(
    ("struct", "path"),
    [
        (gang.GangSpec, ["spec"]),
        (gang.GangStatus, ["status"]),
        (gang.Condition, ["status", "conditions"]),
        (gang.RequeueState, ["status", "lastRequeueState"]),
    ],
)
def test_crd_schema_matches_struct_fields(render, struct, path):
    # The API server drops an unknown field without an error.
    schema = render().list_objects("CustomResourceDefinition")[0]["spec"]["versions"][0]["schema"][
        "openAPIV3Schema"
    ]
    for key in path:
        schema = schema["properties"][key]
    fields = {field.encode_name for field in msgspec.structs.fields(struct)}
    assert schema.get("items", schema)["properties"].keys() == fields


def test_kind_tables_match():
    rows = yaml.safe_load((ROOT / "charts/muster/kinds.yaml").read_text())["kinds"]
    chart_rows = {
        (row["apiVersion"], row["plural"], "runToCompletion" in row, "suspend" in row) for row in rows
    }
    workloads = [kind for kind in BUILT_IN_KINDS if kind is not POD]
    assert chart_rows == {
        (kind.api_version, kind.plural, kind.run_to_completion, bool(kind.suspend_path)) for kind in workloads
    }


def test_default_policies_match(render):
    chart_policy, source_policy = parse_policy(render().get_env()["MUSTER_POLICY"]), parse_policy()
    for field in [
        "max_schedule_timeout",
        "pass_after",
        "order",
        "fair_half_life",
        "autoscaler",
        "topology_levels",
        "schedulers",
        "kinds",
    ]:
        assert getattr(chart_policy, field) == getattr(source_policy, field)
