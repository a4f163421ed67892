"""The order, times and changes of the rows of `kubectl muster queue`."""

import msgspec
import pytest

from tests.unit.kubectl.builders import NOW, build_gang, list_job_names
from webhook.api.times import format_timestamp
from webhook.kubectl.queue import ChangeTracker, build_queue_row, build_queue_rows


def test_rows_are_ordered_and_omit_terminated_gangs():
    gangs = [
        build_gang("done", "Succeeded"),
        build_gang("held", on_hold=True, age_seconds=900),
        build_gang("second", position=2, age_seconds=500),
        build_gang("old", "Suspended", size=0),
        build_gang("first", position=1),
        build_gang("running", "Running"),
        build_gang("paused", "Suspended"),
    ]
    assert list_job_names(build_queue_rows(gangs, NOW)) == ["running", "first", "second", "held", "paused"]
    assert list_job_names(build_queue_rows(gangs, NOW, show_all=True))[5:] == ["done", "old"]
    assert build_queue_row(gangs[1], NOW).phase == "Held"


@pytest.mark.parametrize(
    ("phase", "status", "expected"),
    [
        ("Queued", {}, (60, None)),
        ("Queued", {"attempt": 1, "gathering_at": format_timestamp(NOW - 5)}, (5, None)),
        ("Running", {"started_at": format_timestamp(NOW - 20)}, (40, 20)),
        (
            "Succeeded",
            {"started_at": format_timestamp(NOW - 20), "finished_at": format_timestamp(NOW - 5)},
            (40, 15),
        ),
        ("Suspended", {}, (None, None)),
    ],
)
def test_wait_time_ends_when_run_time_starts(phase, status, expected):
    row = build_queue_row(build_gang("a", phase, **status), NOW)
    assert (row.wait_seconds, row.run_seconds) == expected


def test_json_has_the_message_and_the_reason_code():
    row = msgspec.to_builtins(build_queue_row(build_gang("a", reason="TooLarge", message="Any text"), NOW))
    assert (row["reason"], row["reasonCode"]) == ("Any text", "TooLarge")


def test_tracker_reports_changes_and_outcomes_once():
    tracker, finished = ChangeTracker(show_all=False), build_gang("old", "Succeeded")
    gangs = [build_gang("a"), build_gang("b", reason="Pending"), finished]
    assert list_job_names(tracker.collect_changes(gangs, NOW)) == ["a", "b"]
    assert tracker.collect_changes(gangs, NOW + 9) == []
    rows = tracker.collect_changes([build_gang("a", "Failed"), finished], NOW)
    assert [(row.phase, row.reason_code) for row in rows] == [("Failed", ""), ("Deleted", "")]
    assert tracker.collect_changes([finished], NOW) == []
