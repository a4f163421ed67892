"""Which owner's settings apply when a controller has copied its metadata to a child."""

import pytest

from sandbox.manifests import build_cronjob, build_deployment, build_job
from tests.kinds.cases import CASES
from tests.kinds.children import build_object_tree, with_metadata, with_owner, with_server_fields
from webhook.api import names
from webhook.api.groups import find_group
from webhook.api.pods import PodGroupingFields
from webhook.api.policy import parse_policy
from webhook.api.workloads import parse_workload

POLICY = parse_policy()
COPYING_PARENTS = {"deployment": build_deployment()} | {
    name: CASES[name].manifest for name in ("rayjob", "rayservice", "lws")
}


def get_time_limit(parent, child, parent_limit, child_limit, pod_limit=None):
    """Return the `time_limit` of a pod of `child`, with each limit set on its object unless it is None."""
    parent_values, child_values, pod_values = (
        {names.TIME_LIMIT: limit} if limit else {} for limit in (parent_limit, child_limit, pod_limit)
    )
    chain = [
        parse_workload(POLICY.kinds[obj["apiVersion"], obj["kind"]], with_metadata(obj, annotations=values))
        for obj, values in ((child, child_values), (parent, parent_values))
    ]
    pod = PodGroupingFields(name="pod-0", metadata_values=pod_values, owner=chain[0].reference)
    return find_group(pod, chain, {}, POLICY, lambda: "pod").settings.time_limit


@pytest.mark.parametrize("manifest", COPYING_PARENTS.values(), ids=COPYING_PARENTS)
@pytest.mark.parametrize(
    ("parent_limit", "pod_limit", "expected"),
    [
        pytest.param("1h", None, 3600, id="changed"),
        pytest.param(None, None, None, id="removed"),
        pytest.param("1h", "1s", 1, id="set on the pod"),
    ],
)
def test_parent_overrides_the_copy_on_its_child(manifest, parent_limit, pod_limit, expected):
    parent, child, *_ = build_object_tree(manifest)
    assert get_time_limit(parent, child, parent_limit, "1m", pod_limit) == expected


def test_child_overrides_a_parent_that_copies_nothing():
    cronjob = with_server_fields(build_cronjob())
    assert get_time_limit(cronjob, with_owner(cronjob, build_job()), "1h", "1m") == 60
    jobset, job, *_ = build_object_tree(CASES["jobset"].manifest)
    assert get_time_limit(jobset, job, "1h", "1m") == 60
