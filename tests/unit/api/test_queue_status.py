"""The start of a wait, and the capacity that a reservation keeps idle."""

import pytest

from webhook.api.gang import Gang, GangSpec, GangStatus
from webhook.api.queue_status import compute_reserved_idle, get_wait_start
from webhook.api.times import format_timestamp

SUBMITTED_AT, GATHERING_AT = 1_800_000_000, 1_800_000_060


@pytest.mark.parametrize(
    ("attempt", "gathering_at", "expected"),
    [
        pytest.param(0, format_timestamp(GATHERING_AT), SUBMITTED_AT, id="first attempt"),
        pytest.param(1, format_timestamp(GATHERING_AT), GATHERING_AT, id="requeued"),
        pytest.param(1, "", SUBMITTED_AT, id="requeue time unset"),
    ],
)
def test_wait_starts_at_submission_or_requeue(attempt, gathering_at, expected):
    spec = GangSpec(created_at=format_timestamp(SUBMITTED_AT))
    gang = Gang(spec=spec, status=GangStatus(attempt=attempt, gathering_at=gathering_at))
    assert get_wait_start(gang) == expected


@pytest.mark.parametrize(
    ("requested", "free_amounts", "expected"),
    [
        pytest.param(7, [5, 8, 8], [5, 2, 0], id="enough capacity"),
        pytest.param(16, [0, 3], [0, 3], id="insufficient capacity"),
        pytest.param(4, [-2, 8], [0, 4], id="overcommitted node"),
    ],
)
def test_idle_capacity_is_capped_at_the_request(requested, free_amounts, expected):
    assert compute_reserved_idle(requested, free_amounts) == expected
