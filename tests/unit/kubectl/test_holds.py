"""The annotations that `kubectl muster resume` writes."""

from unittest.mock import create_autospec

import pytest

from tests.unit.kubectl.builders import NOW, build_gang
from webhook.api import names
from webhook.api.times import format_timestamp
from webhook.kubectl.cluster import ClusterClient
from webhook.kubectl.holds import resume_target
from webhook.kubectl.targets import ResolvedTarget, parse_target

EARLIER, LATER = format_timestamp(NOW - 10), format_timestamp(NOW)


@pytest.mark.parametrize(
    ("evictions", "expected"),
    [
        pytest.param([("Queued", "")], None, id="not evicted"),
        pytest.param([("Backoff", LATER)], None, id="in backoff"),
        pytest.param([("Inactive", EARLIER), ("Backoff", LATER)], EARLIER, id="one inactive"),
        pytest.param([("Inactive", LATER), ("Inactive", EARLIER)], LATER, id="several inactive"),
    ],
)
def test_resume_writes_the_latest_deactivation_time(evictions, expected):
    cluster = create_autospec(ClusterClient, instance=True)
    gangs = [build_gang("a", phase, evicted_at=evicted_at) for phase, evicted_at in evictions]
    lines = list(resume_target(cluster, ResolvedTarget(target=parse_target("job/a"), gangs=gangs)))

    [((reference, metadata), _)] = cluster.patch_metadata.call_args_list
    assert reference.name == "a"
    assert metadata["annotations"] == {names.HOLD: None} | ({names.RESUME: expected} if expected else {})
    assert ("back of the queue" in lines[-1]) == bool(expected)
