"""Random runs with every kind of workload, judged by which pods stopped and who then ran.

`event_generator` builds a scenario from a seed, `simulation` runs it, and `outcome_checker` checks it.
Set MUSTER_OUTCOME_SEEDS to a range such as 100-500 to run other seeds.
"""

import os
from pprint import pformat

import pytest

from tests.rules.event_generator import generate_scenario
from tests.rules.simulation import run_scenario

_SEED_RANGE = range(*map(int, os.environ.get("MUSTER_OUTCOME_SEEDS", "0-18").split("-")))
# These reach rarer cases: a pending pod of higher priority than the preemptor, two preemptions that share a
# node, and victims both in and outside muster's scope. A change to the generator invalidates them.
SEEDS = sorted({*_SEED_RANGE, 48, 113, 291})


@pytest.mark.parametrize("seed", SEEDS)
def test_guarantees_hold_in_a_random_run(seed):
    scenario = generate_scenario(seed)
    assert run_scenario(scenario).violations == [], pformat(scenario)
