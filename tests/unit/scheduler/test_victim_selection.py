"""The choice of victims, against an exhaustive search of small cases."""

from collections import Counter
from itertools import combinations
from random import Random
from typing import NamedTuple

import pytest

from tests.unit.scheduler.builders import assign_names, build_node, build_requirements
from webhook.api.gang import VictimCause
from webhook.api.requirements import PodRequirements
from webhook.scheduler.resources import Slot
from webhook.scheduler.snapshot import ClusterUsage
from webhook.scheduler.types import BoundPod, EvictionScope, PlacementRequest, PodSetRequest, Run
from webhook.scheduler.victim_selection import Candidate, EvictionUnit, select_victims

NODE = build_node(cpu=16, gpus=8, max_pods=20)
PRIORITIES = (2, 1, 0)
CASES_PER_SEED = 100


class RunningPod(NamedTuple):
    requirements: PodRequirements
    lost_work: int
    priority: int = 0
    node_index: int = 0
    cause: VictimCause = VictimCause.PRIORITY
    scope: EvictionScope = EvictionScope.POD


class Case(NamedTuple):
    pods: list[RunningPod]
    requirements: PodRequirements
    pod_count: int = 1
    node_count: int = 1


def build_pod(gpus, lost_work, **fields):
    return RunningPod(build_requirements(cpu=0, gpus=gpus), lost_work, **fields)


def build_candidate(index, pod):
    unit = EvictionUnit(
        key=str(index),
        pod_uids=(str(index),),
        run=Run(eviction_scope=pod.scope),
        priority=pod.priority,
        lost_work=pod.lost_work,
        age_seconds=pod.lost_work,
        slots=[Slot(pod.node_index, pod.requirements, 1)],
        amounts_by_node={pod.node_index: pod.requirements.requests},
        nodes=1 << pod.node_index,
    )
    return Candidate(unit, pod.cause)


def select_indexes(case):
    """Return the indexes into `case.pods` of the victims that `select_victims` chooses, or None."""
    usage = ClusterUsage()
    usage.set_nodes(assign_names([NODE] * case.node_count))
    for index, pod in enumerate(case.pods):
        usage.set_bound_pod(str(index), BoundPod(str(pod.node_index), pod.requirements, Run()))
    snapshot = usage.build_snapshot(0)
    victims = select_victims(
        PlacementRequest((PodSetRequest(case.requirements, case.pod_count),)),
        [build_candidate(index, pod) for index, pod in enumerate(case.pods)],
        free=snapshot.free,
        snapshot=snapshot,
        nodes=snapshot.nodes.all_nodes,
        should_abort=lambda: False,
    )
    return None if victims is None else {int(victim.unit.key) for victim in victims}


def fits_without(case, victim_indexes):
    free_by_node = [Counter(NODE.allocatable) for _ in range(case.node_count)]
    for index, pod in enumerate(case.pods):
        if index not in victim_indexes:
            free_by_node[pod.node_index].subtract(pod.requirements.requests)
    requests = case.requirements.requests.items()
    counts = (min(free[name] // amount for name, amount in requests if amount) for free in free_by_node)
    return sum(counts) >= case.pod_count


def compute_cost(case, victim_indexes):
    """Return the lost work at each priority, the highest first."""
    victims = [case.pods[index] for index in victim_indexes]
    return [sum(pod.lost_work for pod in victims if pod.priority == priority) for priority in PRIORITIES]


def find_least_cost(case):
    indexes = range(len(case.pods))
    subsets = (*combinations(indexes, size) for size in range(len(indexes) + 1))
    return min((compute_cost(case, subset) for subset in subsets if fits_without(case, subset)), default=None)


def generate_cases(seed, *, node_count, pod_count):
    """Yield cases of at most 8 running pods in which the request does not fit without a victim."""
    random = Random(seed)
    for _ in range(CASES_PER_SEED):
        pods, priorities = [], random.sample(PRIORITIES, random.randint(1, len(PRIORITIES)))
        for node_index in range(node_count):
            free_cpus, free_gpus = 16, 8
            for _ in range(8 // node_count):
                cpus, gpus = random.randint(0, min(4, free_cpus)), random.randint(0, min(4, free_gpus))
                free_cpus, free_gpus = free_cpus - cpus, free_gpus - gpus
                requirements = build_requirements(cpu=cpus, gpus=gpus)
                pods.append(
                    RunningPod(requirements, random.randint(1, 50), random.choice(priorities), node_index)
                )
        max_gpus = min(9, 9 * node_count // pod_count)
        requirements = build_requirements(cpu=random.randint(0, max_gpus), gpus=random.randint(1, max_gpus))
        if not fits_without(case := Case(pods, requirements, pod_count, node_count), ()):
            yield case


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("node_count", "pod_count"), [(1, 1), (2, 1), (1, 2), (1, 4)])
def test_victims_have_the_least_cost(seed, node_count, pod_count):
    for case in generate_cases(seed, node_count=node_count, pod_count=pod_count):
        indexes = select_indexes(case)
        assert (indexes and compute_cost(case, indexes)) == find_least_cost(case), case


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("node_count", "pod_count"), [(1, 1), (1, 3), (2, 1), (2, 3), (4, 2)])
def test_victims_suffice_at_the_lowest_priority_and_none_is_surplus(seed, node_count, pod_count):
    for case in generate_cases(seed, node_count=node_count, pod_count=pod_count):
        if (indexes := select_indexes(case)) is None:
            assert not fits_without(case, range(len(case.pods))), case
            continue
        assert fits_without(case, indexes), case
        assert not any(fits_without(case, indexes - {index}) for index in indexes), case
        max_priority = max(case.pods[index].priority for index in indexes)
        lower_indexes = {index for index, pod in enumerate(case.pods) if pod.priority < max_priority}
        assert not fits_without(case, lower_indexes), case


@pytest.mark.parametrize(
    ("pods", "gpus", "expected"),
    [
        pytest.param(
            [build_pod(1, 10)] * 8 + [build_pod(4, 11, node_index=1)] * 2, 8, {8, 9}, id="least work in total"
        ),
        pytest.param(
            [build_pod(8, 1, priority=1), build_pod(8, 10**6, node_index=1)],
            1,
            {1},
            id="priority before work",
        ),
        pytest.param(
            [build_pod(8, 1), build_pod(8, 9, priority=2, node_index=1, cause=VictimCause.OVERRUN)],
            1,
            {1},
            id="overrun before priority",
        ),
        pytest.param(
            [
                build_pod(8, 1, cause=VictimCause.OVERRUN),
                build_pod(8, 9, node_index=1, cause=VictimCause.STALLED),
            ],
            1,
            {1},
            id="stalled before overrun",
        ),
        pytest.param(
            [build_pod(8, 1, scope=EvictionScope.FOREIGN_POD), build_pod(8, 9, node_index=1)],
            1,
            {1},
            id="in scope before foreign",
        ),
    ],
)
def test_order_of_criteria(pods, gpus, expected):
    assert select_indexes(Case(pods, build_requirements(cpu=0, gpus=gpus), node_count=2)) == expected
