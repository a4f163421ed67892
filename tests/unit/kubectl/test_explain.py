"""The competitors and advice of `kubectl muster explain`."""

import pytest

from tests.unit.kubectl.builders import NOW, build_gang, list_job_names
from webhook.api.gang import Reason
from webhook.kubectl.explain import explain_gang


def test_only_competitors_for_the_same_devices_are_listed():
    gang = build_gang("target", position=5)
    other_gangs = [
        build_gang("first", position=1),
        build_gang("cpu", position=2, gpus=0),
        build_gang("later", position=6),
        build_gang("running", "Running", scheduled=2),
    ]
    explanation = explain_gang(gang, [gang, *other_gangs], NOW)
    assert list_job_names(explanation.ahead) == ["first"]
    assert list_job_names(explanation.running) == ["running"]
    assert explanation.others_ahead == 3


@pytest.mark.parametrize(
    ("reason", "reserved_nodes", "expected"),
    [
        (Reason.NO_MATCHING_NODE, (), "selector and tolerations"),
        (Reason.TOO_LARGE, (), "fewer or smaller pods"),
        (Reason.LONG_RUNNING_PODS, (), "fewer or smaller pods"),
        (Reason.INSUFFICIENT_CAPACITY, ("a",), "has reserved nodes"),
        (Reason.BEHIND_EARLIER_ENTRY, (), "backfilled"),
        ("", (), "backfilled"),
    ],
)
def test_advice_depends_on_the_reason_not_the_message(reason, reserved_nodes, expected):
    gang = build_gang(
        "a", position=1, reason=reason, reserved_nodes=reserved_nodes, message="no node matches"
    )
    assert expected in explain_gang(gang, [gang], NOW).advice[0]


@pytest.mark.parametrize(
    ("phase", "reason", "expected"),
    [
        ("Inactive", Reason.DEACTIVATED, ["kubectl muster resume job/a -n team"]),
        ("Inactive", Reason.TIME_LIMIT_EXCEEDED, ["longer muster.dev/time-limit", "muster resume job/a"]),
        ("Backoff", Reason.TIME_LIMIT_EXCEEDED, ["at the back of the queue"]),
        ("Backoff", Reason.PREEMPTED, ["at its previous queue position"]),
        ("Failed", Reason.TIME_LIMIT_EXCEEDED, ["Resubmit it with a longer"]),
        ("Queued", Reason.DEPENDENCY_NOT_READY, ["the object that the message names"]),
    ],
)
def test_advice_for_a_gang_outside_the_queue(phase, reason, expected):
    gang = build_gang("a", phase, reason=reason)
    for line, expected_text in zip(explain_gang(gang, [gang], NOW).advice, expected, strict=True):
        assert expected_text in line
