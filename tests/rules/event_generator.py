"""Generates the input of a `Simulation` from a seed, as plain data that can be printed and reduced."""

from enum import StrEnum
from random import Random
from typing import NamedTuple

NODE_COUNT, GPUS_PER_NODE = 3, 4
NAMESPACES = ("red", "green")
_ROUND_COUNT = 8
_PRIORITIES = (-10, 0, 100, 500, 1000)
_TIME_LIMITS = ("300s", "600s", "2h", "never", None)
_TIME_LIMIT_ACTIONS = ("suspend", "fail", "requeue", None)


class Kind(StrEnum):
    GANG = "gang"
    ARRAY = "array"
    SERVICE = "service"
    POD = "pod"
    # A ReplicaSet with `queue: false`, and one in a disabled namespace. Neither preempts.
    UNQUEUED = "unqueued"
    FOREIGN = "foreign"


class Workload(NamedTuple):
    name: str
    kind: Kind
    size: int
    gpus: int
    priority: int
    namespace: str = NAMESPACES[0]
    stop_seconds: int = 0
    # The node of its pods' volume, "missing" for a claim that does not exist, or "" for no volume.
    volume: str = ""
    # kube-scheduler rejects its pods for a reason that muster cannot read.
    is_unbindable: bool = False

    @property
    def is_queued(self):
        return self.kind not in (Kind.UNQUEUED, Kind.FOREIGN)

    @property
    def is_job(self):
        return self.kind in (Kind.GANG, Kind.ARRAY)


class Event(NamedTuple):
    """A call of the `Simulation` method `method`, before the step `step_index` of its round."""

    step_index: int
    method: str
    arguments: tuple


class Round(NamedTuple):
    """Events that happen within seconds, after which the cluster runs until it is stable."""

    events: list[Event]
    # If set, it determines the writes at which the leader crashes.
    crash_seed: int | None = None


class Scenario(NamedTuple):
    has_autoscaler: bool
    rounds: list[Round]


def generate_scenario(seed):
    return _Generator(seed).generate_scenario()


class _Generator:
    def __init__(self, seed):
        self._random, self._workloads = Random(seed), []

    def generate_scenario(self):
        """The first round fills the cluster. Priorities then tend to rise, so that most arrivals preempt."""
        random, events = self._random, []
        while sum(workload.size * workload.gpus for workload in self._workloads) < NODE_COUNT * GPUS_PER_NODE:
            events += self._generate_submission(0, _PRIORITIES[:3])
        rounds = [Round(events), *map(self._generate_round, range(_ROUND_COUNT))]
        return Scenario(random.random() < 0.3, rounds)

    def _generate_round(self, index):
        random, events = self._random, []
        priorities = _PRIORITIES[1 + index * 2 // _ROUND_COUNT :]
        if random.random() < 0.75:
            events += self._generate_submission(0, priorities)
        for _ in range(random.choice((0, 0, 1, 1, 2)) if events else 2):
            events += self._generate_disturbance(random.choice((0, 0, 1, 2, 4)), priorities)
        return Round(events, random.randrange(1000) if random.random() < 0.4 else None)

    def _generate_submission(self, step_index, priorities):
        random = self._random
        kind = random.choices((Kind.GANG, Kind.ARRAY, Kind.SERVICE, Kind.POD), (5, 2, 2, 1))[0]
        gpus = random.choice((1, 1, 2, 4))
        size = 1 if kind is Kind.POD else random.randint(1 + (kind is Kind.ARRAY), max(2, 6 // gpus))
        has_volume = size * gpus <= GPUS_PER_NODE and random.random() < 0.25
        workload = self._add_workload(
            kind,
            size=size,
            gpus=gpus,
            priority=random.choice(priorities),
            volume=random.choice(("node-0", "node-1", "node-2", "missing")) if has_volume else "",
            is_unbindable=kind is Kind.GANG and random.random() < 0.05,
        )
        events = [Event(step_index, "submit_workload", (workload,))]
        if random.random() < 0.3:
            events.append(Event(step_index, "set_setting", (workload.name, *self._generate_setting())))
        if random.random() < 0.15:
            events.append(
                Event(step_index, "set_budget", (workload.name, random.randint(1, max(1, size - 1))))
            )
        if random.random() < 0.1:
            events.append(Event(step_index, "refuse_next_eviction", ()))
        return events

    def _generate_disturbance(self, step_index, priorities):
        random = self._random
        workload = random.choice(self._workloads)
        match random.randrange(14):
            case 0:
                return self._generate_submission(step_index, priorities)
            case 1 | 2 | 3:
                kind = random.choice((Kind.UNQUEUED, Kind.FOREIGN))
                priority = random.choice((-20, 0, 0, 50, 2000))
                call = (
                    "submit_workload",
                    self._add_workload(kind, size=random.randint(1, 5), gpus=1, priority=priority),
                )
            case 4:
                call = "cancel_workload", workload.name
            case 5:
                call = "finish_pods", workload.name
            case 6:
                services = [other for other in self._workloads if other.kind is Kind.SERVICE]
                call = "scale_up", random.choice(services or [workload]).name
            case 7:
                return [Event(0, "set_budget", (workload.name, random.randint(1, workload.size)))]
            case 8:
                call = ("refuse_next_eviction",)
            case 9 | 10:
                call = "set_setting", workload.name, *self._generate_setting()
            case 11:
                call = "set_default", random.choice(NAMESPACES), *self._generate_setting()
            case _:
                return [Event(0, "skip_time", (random.choice((250, 550)),))]
        return [Event(step_index, call[0], call[1:])]

    def _generate_setting(self):
        if self._random.random() < 0.7:
            return "time-limit", self._random.choice(_TIME_LIMITS)
        return "on-time-limit", self._random.choice(_TIME_LIMIT_ACTIONS)

    def _add_workload(self, kind, **fields):
        workload = Workload(
            f"{kind}-{len(self._workloads)}",
            kind,
            namespace="disabled" if kind is Kind.FOREIGN else self._random.choice(NAMESPACES),
            stop_seconds=self._random.choice((0, 0, 2, 5, 25)),
            **fields,
        )
        self._workloads.append(workload)
        return workload
