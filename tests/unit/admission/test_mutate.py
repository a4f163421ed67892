"""The patches that /mutate returns for pods and workloads."""

import gc
import re
import time
import tracemalloc
from datetime import datetime

import pytest

from sandbox.manifests import (
    build_cronjob,
    build_deployment,
    build_job,
    build_namespace,
    build_object,
    build_pod,
    build_replicaset,
    build_statefulset,
)
from tests.support.reviews import (
    WebhookClient,
    build_failing_lister,
    build_pod_from_template,
    build_review,
    with_uid,
)
from webhook.admission.lister import LookupFailedError
from webhook.api.times import format_timestamp

ALL = {"min-members": "all"}
NAMED = {"group": "ring", "group-size": 5}
CREATED_AT = "muster.dev/created-at"
FLUENCE = {"scheduling.x-k8s.io/pod-group": "ring", "fluence.group-size": "5"}
GROUP_NAME_PATTERN = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"

# (owners from the top down, expected size, whether the pod is gated)
OWNER_CASES = {
    "job": ([build_job("w", 4)], 4, False),
    "job-few-completions": ([build_job("w", 4, completions=2)], 2, False),
    "job-many-completions": ([build_job("w", 4, completions=9)], 4, False),
    "job-work-queue": ([build_job("w", 4, spec={"completions": None})], 4, False),
    "job-gang": ([build_job("w", 4, settings=ALL)], 4, True),
    "job-gang-by-label": ([build_job("w", 4, labels={"muster.dev/min-members": "2"})], 4, True),
    "job-gang-by-template": ([build_job("w", 4, pod_settings=ALL)], 4, True),
    "job-gang-of-one": ([build_job("w", 1, settings=ALL)], 1, False),
    "job-with-node": ([build_job("w", 4, settings=ALL, node_name="n")], 4, False),
    "job-in-kueue": ([build_job("w", 4, settings=ALL, labels={"kueue.x-k8s.io/queue-name": "q"})], 4, False),
    "job-gang-scheduler": ([build_job("w", 4, scheduler="volcano")], 4, False),
    "job-named": ([build_job("w", 2, settings=NAMED)], 5, True),
    "job-named-in-template": ([build_job("w", 2, pod_settings=NAMED)], 5, True),
    "job-named-as-for-fluence": ([build_job("w", 2, labels=FLUENCE)], 5, True),
    "cronjob": ([build_cronjob("top", 3), build_job("w", 3)], 3, False),
    "cronjob-gang": ([build_cronjob("top", 3, settings=ALL), build_job("w", 3)], 3, True),
    "replicaset": ([build_replicaset("w", 3)], 3, False),
    "deployment-mid-rollout": ([build_deployment("top", 9), build_replicaset("w", 3)], 3, False),
    "deployment-gang": ([build_deployment("top", 3, settings=ALL), build_replicaset("w", 3)], 3, True),
    "deployment-device": ([build_deployment("top", 3), build_replicaset("w", 3, gpus=1)], 3, True),
    "deployment-device-unqueued": (
        [build_deployment("top", 3, settings={"queue": False}), build_replicaset("w", 3, gpus=1)],
        3,
        False,
    ),
    "deployment-stale-copy": ([build_deployment("top", 3), build_replicaset("w", 3, settings=ALL)], 3, False),
    "statefulset-device": ([build_statefulset("w", 3, gpus=1)], 3, True),
    "statefulset-parallel": ([build_statefulset("w", 3, policy="Parallel")], 3, False),
    "statefulset-parallel-gang": ([build_statefulset("w", 3, policy="Parallel", settings=ALL)], 3, True),
    "statefulset-ordered-gang": ([build_statefulset("w", 3, settings=ALL)], 3, False),
    "unknown-owner": ([build_object("example.com/v1", "Sim", "w", spec=build_job("w", 4)["spec"])], 1, False),
}


def admit_pod(*owners, other_objects=(), policy=None):
    """Return a client that serves the chain `owners`, and its response for a pod of the last owner."""
    chain = []
    for owner in owners:
        chain.append(with_uid(owner, chain[-1] if chain else None))
    webhook = WebhookClient(*chain, *other_objects, policy=policy)
    return webhook, webhook.mutate_object(build_pod_from_template(chain[-1]))


@pytest.mark.parametrize("name", OWNER_CASES)
def test_owned_pod_gets_group_size_and_gate_once(name):
    owners, size, gated = OWNER_CASES[name]
    webhook, response = admit_pod(*owners)
    assert (response.allowed, response.size, response.gated) == (True, size, gated)
    assert re.fullmatch("ring" if "named" in name else r"w-\w+", response.group)
    assert webhook.mutate_object(response.result).patch == []


@pytest.mark.parametrize(
    ("pod", "size", "gated"),
    [
        (build_pod("standalone"), 1, False),
        (build_pod("standalone-"), 1, False),
        (build_pod("standalone", settings=ALL), 1, False),
        (build_pod(settings=NAMED), 5, True),
        (build_pod(labels={"muster.dev/group": "ring", "muster.dev/group-size": "5"}), 5, True),
        (build_pod(labels=FLUENCE), 5, True),
        (build_pod(settings=NAMED | {"min-members": 1}), 5, False),
    ],
)
def test_standalone_pod_gets_group_size_and_gate_once(pod, size, gated):
    response = WebhookClient().mutate_object(pod)
    assert (response.size, response.gated, response.group == "ring") == (size, gated, size == 5)
    assert WebhookClient().mutate_object(response.result).patch == []


def test_group_is_shared_per_owner_uid():
    first, second = with_uid(build_job("w", 2)), with_uid(build_job("w", 7))
    webhook = WebhookClient(first, second)
    one, two, other = (
        webhook.mutate_object(build_pod_from_template(owner, "w-0")) for owner in (first, first, second)
    )
    assert one.group == two.group != other.group
    assert (one.size, other.size) == (2, 7)


def test_pods_sharing_generate_name_get_distinct_groups():
    webhook = WebhookClient()
    assert len({webhook.mutate_object(build_pod("same-")).group for _ in range(20)}) == 20


def test_copied_pod_does_not_join_original_group():
    _, original = admit_pod(build_job("w", 4, settings=ALL))
    copy = WebhookClient().mutate_object(build_pod("debug", labels=original.result["metadata"]["labels"]))
    assert (copy.group == original.group, copy.size, copy.gated) == (False, 1, False)


@pytest.mark.parametrize("name", ["a" * 253, "a." * 126 + "a", "a" * 49 + "-" + "b" * 20, "0"])
def test_any_name_gives_a_valid_group(name):
    assert re.fullmatch(GROUP_NAME_PATTERN, admit_pod(build_replicaset(name))[1].group)
    assert re.fullmatch(GROUP_NAME_PATTERN, WebhookClient().mutate_object(build_pod(name)).group)


@pytest.mark.parametrize("empty", [None, {}])
def test_null_and_empty_maps_are_filled(empty):
    pod = build_pod(spec={"schedulingGates": None})
    pod["metadata"] |= {"labels": empty, "annotations": empty, "ownerReferences": None}
    response = WebhookClient().mutate_object(pod)
    assert response.size == 1
    assert response.created_at


def test_patch_adds_only_group_size_timestamp_and_gate():
    owner = with_uid(build_job("w", 2, settings=ALL))
    member = build_pod(
        owner=owner, labels={"a": "b"}, annotations={"c": "d"}, gates=["other"], spec={"novel": [1]}
    )
    response = WebhookClient(owner).mutate_object(member)
    assert sorted((operation["op"], operation["path"]) for operation in response.patch) == [
        ("add", "/metadata/annotations/muster.dev~1created-at"),
        ("add", "/metadata/labels/muster.dev~1group"),
        ("add", "/metadata/labels/muster.dev~1group-size"),
        ("add", "/spec/schedulingGates/-"),
    ]


@pytest.mark.parametrize("build", [build_pod, build_job])
@pytest.mark.parametrize("submitted", [None, "2001-01-01T00:00:00.000000Z", "2999-01-01T00:00:00Z", "x", ""])
def test_created_at_is_set_to_now_in_microseconds(build, submitted):
    before = time.time()
    response = WebhookClient().mutate_object(
        build(annotations={} if submitted is None else {CREATED_AT: submitted})
    )
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z", response.created_at)
    assert before - 1e-6 <= datetime.fromisoformat(response.created_at).timestamp() <= time.time() + 1e-6


@pytest.mark.parametrize("build", [build_pod, build_job])
def test_recent_created_at_from_client_is_overwritten(build):
    recent = format_timestamp(time.time() - 2)
    obj = build(labels={"muster.dev/group": "ring"}, annotations={CREATED_AT: recent})
    obj["metadata"]["managedFields"] = [
        {"fieldsV1": {"f:metadata": {"f:annotations": {f"f:{CREATED_AT}": {}}}}}
    ]
    assert WebhookClient().mutate_object(obj).created_at > recent


def test_timestamp_always_has_six_fractional_digits():
    assert format_timestamp(0) == "1970-01-01T00:00:00.000000Z"


def test_job_is_annotated_once_and_spec_is_unchanged():
    response = WebhookClient().mutate_object(build_job("w", 2, settings=ALL))
    assert response.result["spec"] == build_job("w", 2)["spec"]
    assert WebhookClient().mutate_object(response.result).patch == []


def test_dry_run_is_mutated_identically():
    response = WebhookClient().mutate_object(build_pod(settings=NAMED), dryRun=True)
    assert (response.group, response.size, response.gated) == ("ring", 5, True)


OUT_OF_SCOPE_CASES = {
    "daemonset": (build_pod(owner=with_uid(build_object("apps/v1", "DaemonSet", "d"))), {}),
    "mirror": (build_pod(annotations={"kubernetes.io/config.mirror": "x"}), {}),
    "ignored": (build_pod(labels={"muster.dev/ignore": "true"}), {}),
    "ignored-job": (build_job(settings={"ignore": True}), {}),
    "kube-system": (build_pod(), {"namespace": "kube-system"}),
    "own-namespace": (build_pod(), {"namespace": "muster-system"}),
    "not-enabled": (build_pod(), {"namespace": "plain"}),
    "update": (build_pod(), {"operation": "UPDATE", "old": build_pod()}),
    "subresource": (build_pod(), {"subResource": "binding"}),
    "deployment": (build_deployment(), {}),
    "cronjob": (build_cronjob(), {}),
    "foreign-pod": (build_object("example.com/v1", "Pod", "p"), {}),
}


@pytest.mark.parametrize("name", OUT_OF_SCOPE_CASES)
def test_out_of_scope_object_is_not_patched(name):
    obj, request = OUT_OF_SCOPE_CASES[name]
    response = WebhookClient(
        build_namespace("plain", enabled=False), build_namespace("kube-system")
    ).mutate_object(obj, **request)
    assert (response.allowed, response.patch) == (True, [])


@pytest.mark.parametrize("winner", range(5))
@pytest.mark.parametrize("quorum", ["1", "2"])
def test_precedence_is_pod_owners_namespace_chart(winner, quorum):
    overridden = {"min-members": "2" if quorum == "1" else "1"}
    pod_settings, job_settings, cronjob_settings, namespace_settings, chart_settings = [
        *[{}] * winner,
        {"min-members": quorum},
        *[overridden] * (4 - winner),
    ]
    owners = (
        build_cronjob(settings=cronjob_settings),
        build_job("w", 3, settings=job_settings, pod_settings=pod_settings),
    )
    _, response = admit_pod(
        *owners,
        other_objects=[build_namespace("team", settings=namespace_settings)],
        policy={"defaults": chart_settings},
    )
    assert response.gated == (quorum == "2")


def test_namespace_group_and_size_are_ignored():
    _, response = admit_pod(build_job("w", 3), other_objects=[build_namespace("team", settings=NAMED)])
    assert (response.group == "ring", response.size) == (False, 3)


def test_namespace_quorum_is_ignored_for_deployment():
    other_objects = [build_namespace("team", settings=ALL)]
    assert not admit_pod(build_deployment("top", 3), build_replicaset("w", 3), other_objects=other_objects)[
        1
    ].gated
    assert admit_pod(build_job("w", 3), other_objects=other_objects)[1].gated


def test_invalid_value_falls_back_to_next_source():
    assert admit_pod(build_job("w", 3, settings=ALL, pod_settings={"min-members": "lots"}))[1].gated


def test_failed_lookup_adds_only_created_at():
    webhook = WebhookClient(lister=build_failing_lister(LookupFailedError("timed out")))
    response = webhook.mutate_object(build_pod_from_template(with_uid(build_job("w", 3))))
    assert (response.allowed, response.group, response.gated) == (True, None, False)
    assert response.created_at
    assert webhook.mutate_object(response.result).patch == []


def test_internal_error_returns_500_without_details():
    http_response = WebhookClient(lister=build_failing_lister(KeyError("internals"))).post_review(
        "/mutate", build_review(build_pod())
    )
    assert http_response.status_code == 500
    assert "internals" not in http_response.text


def test_only_muster_gate_is_removed_from_bound_pod():
    gang = {"group": "ring", "group-size": 2}
    bound = build_pod(settings=gang, node_name="node-0", gates=["example.com/hold", "muster.dev/gang"])
    assert WebhookClient().mutate_object(bound).result["spec"]["schedulingGates"] == [
        {"name": "example.com/hold"}
    ]


def test_caches_do_not_retain_large_values():
    webhook, value_length = WebhookClient(), 200_000
    tracemalloc.start()
    try:
        for index in range(20):
            text = f"{index}{'x' * value_length}"
            webhook.mutate_object(
                build_pod(text, annotations={"muster.dev/group": text, f"muster.dev/{text}": "1"})
            )
        gc.collect()
        retained_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert retained_bytes < 5 * value_length
