"""Seed objects of every kind, and random corruption of their fields."""

import copy

from sandbox import manifests
from tests.kinds.cases import CASES
from tests.kinds.children import build_object_tree
from tests.support.reviews import (
    build_pod_from_template,
    with_uid,
)
from webhook.api import settings
from webhook.api.times import format_timestamp

GANG_SETTINGS = {"min-members": "all", "schedule-timeout": "1m"}
JOB_STATUS = {"succeeded": 1, "failedIndexes": "1,3-4", "startTime": "2027-01-02T03:04:05Z"}
BUILT_IN_WORKLOADS = [
    with_uid(build("w", 3, settings=GANG_SETTINGS, gpus=1))
    for build in (
        manifests.build_job,
        manifests.build_deployment,
        manifests.build_replicaset,
        manifests.build_statefulset,
    )
]
SEED_OBJECTS = [
    *BUILT_IN_WORKLOADS,
    *map(build_pod_from_template, BUILT_IN_WORKLOADS),
    manifests.build_job("w", 9, settings=GANG_SETTINGS) | {"status": JOB_STATUS},
    manifests.build_cronjob(settings=GANG_SETTINGS),
    manifests.build_pod(
        settings={"group": "g", "group-size": 2, "created-at": format_timestamp(0)}, gates=["other"]
    ),
    manifests.build_namespace("team", settings=GANG_SETTINGS),
    manifests.build_provisioning_request("r", ["a", "b"]),
    *(member for case in CASES.values() for member in build_object_tree(case.manifest)),
]
EDGE_CASE_VALUES = [None, True, 0, -1, 1.5, 2**31, 10**30, "", "x", "0", "a/~b", "\u0663", "\x00", "y" * 300]
EDGE_CASE_VALUES += [
    "0001-01-01T00:00:00+23:59",
    "9999-12-31T23:59:59-23:59",
    [],
    [None],
    [[]],
    [{}],
    {},
    {"": None},
]
SETTING_KEYS = [*settings.KNOWN_KEYS, "muster.dev/", "fluence.group-size", "scheduling.x-k8s.io/pod-group"]
SETTING_VALUES = [
    *(value for value in EDGE_CASE_VALUES if isinstance(value, str)),
    "all",
    "2",
    "true",
    "1h",
    "ring",
]


def iter_fields(value):
    """Yield (container, key or index) for every field under `value`, recursively."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from iter_fields(value[key])


def corrupt_field(value, rng):
    """Delete or replace a random field of `value`, or replace its labels or annotations, in place."""
    parent, key = rng.choice(list(iter_fields(value)))
    match rng.randrange(4):
        case 0:
            del parent[key]
        case 1 | 2:
            parent[key] = copy.deepcopy(rng.choice(EDGE_CASE_VALUES))
        case 3:
            all_metadata = [
                container[field]
                for container, field in iter_fields(value)
                if field == "metadata" and isinstance(container[field], dict)
            ]
            for meta in rng.sample(all_metadata, min(1, len(all_metadata))):
                meta[rng.choice(["labels", "annotations"])] = {
                    rng.choice(SETTING_KEYS): rng.choice(SETTING_VALUES)
                }
