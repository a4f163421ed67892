"""KIND/NAME arguments."""

import pytest

from tests.unit.kubectl.builders import build_gang
from webhook.kubectl.targets import filter_gangs, parse_target


@pytest.mark.parametrize("text", ["job/a", "Job/a", "jobs/a", "job.batch/a", "jobs.v1.batch/a", "gang/a-x"])
def test_kind_accepts_kubectl_spellings(text):
    gangs = [build_gang("a"), build_gang("b")]
    assert filter_gangs(parse_target(text), gangs) == gangs[:1]
    assert filter_gangs(parse_target("job.batch.volcano.sh/a"), gangs) == []
