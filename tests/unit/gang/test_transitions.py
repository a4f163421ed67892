"""The table of phase transitions, and its enforcement."""

import pytest

from tests.support.fake_cluster import FakeCluster
from tests.support.scenarios import finish_job, start_group, submit_gang
from webhook.api.gang import EVICTED_PHASES, FINISHED_PHASES, Phase
from webhook.gang.context import StatusContext
from webhook.gang.phases import TRANSITIONS, InvalidTransitionError, compute_status


def test_table_has_every_phase_and_the_initial_state():
    assert TRANSITIONS.keys() == {"", *Phase}


@pytest.mark.parametrize("phase", Phase)
def test_every_phase_can_finish_or_be_deactivated(phase):
    assert TRANSITIONS[phase] >= {*FINISHED_PHASES, Phase.INACTIVE}


@pytest.mark.parametrize("phase", [*EVICTED_PHASES, Phase.SUSPENDED])
def test_new_attempt_begins_in_gathering(phase):
    assert TRANSITIONS[phase] - {*FINISHED_PHASES, Phase.INACTIVE} == {Phase.GATHERING}


@pytest.mark.parametrize("phase", [Phase.GATHERING, Phase.PROVISIONING, Phase.QUEUED])
def test_waiting_gang_cannot_be_recovering(phase):
    assert Phase.RECOVERING not in TRANSITIONS[phase]


@pytest.mark.parametrize("phase", [Phase.RUNNING, Phase.RECOVERING])
def test_running_gang_cannot_return_to_starting(phase):
    assert Phase.STARTING not in TRANSITIONS[phase]


def test_transition_outside_the_table_raises(monkeypatch):
    with FakeCluster() as cluster:
        key = start_group(cluster, submit_gang(cluster, 2))
        finish_job(cluster, key)
        arguments = cluster.get_state(key), StatusContext(), cluster.now
    assert compute_status(*arguments).status.phase == Phase.SUCCEEDED
    monkeypatch.setitem(TRANSITIONS, Phase.RUNNING, TRANSITIONS[Phase.RUNNING] - {Phase.SUCCEEDED})
    with pytest.raises(InvalidTransitionError, match=r"Running.*Succeeded"):
        compute_status(*arguments)
