"""Draws what happens to a run, and shrinks a schedule that fails."""

import random
from dataclasses import dataclass, replace
from typing import NamedTuple

# Each kind of event, and how often it is drawn.
KINDS = {
    "kill rank": 3,
    "hang rank": 1,
    "break node": 1,
    "sick node": 1,
    "kill": 3,
    "power off": 3,
    "signal": 2,
    "freeze": 6,
    "partition": 4,
    "join": 4,
    "join with another config": 1,
    "stop": 2,
    "stop and do not wait": 1,
    "relaunch": 3,
    "full disk": 2,
    "disk errors": 2,
    "hung mount": 1,
    "data away": 1,
    "lose the lease": 1,
    "lose run.json": 1,
}


class Fault(NamedTuple):
    after: float
    kind: str
    # Picks the victim among the live nodes. 0 is the lease's holder.
    node: int = 0
    lasts: float = 0.0
    # If set, a kill or a freeze comes in the middle of the victim's file operations.
    operation: int = 0


@dataclass(frozen=True)
class Schedule:
    seed: int
    nodes: int
    min_nodes: int
    spares: int
    faults: tuple
    steps: int = 10_000
    # Whether it is a run of `pitstop exec`, and whether its nodes meet at `launch.endpoint`.
    command: bool = False
    endpoint: bool = False
    grain: float = 0.6


def draw(seed):
    rng = random.Random(seed)
    nodes = rng.choice((1, 2, 2, 3))
    kinds = rng.choices(list(KINDS), list(KINDS.values()), k=rng.randint(1, 6))
    faults = tuple(
        Fault(
            round(rng.choice((0.1, 1.5, 1.5, 5)) * rng.uniform(0, 2), 2),
            kind,
            rng.randrange(4),
            round(
                rng.choice((1, 3, 3, 6, 6, 10) + (36,) * (kind == "full disk")) + rng.random(), 2
            ),
            rng.choice((0, 0, rng.randint(1, 12))),
        )
        for kind in kinds
    )
    return Schedule(
        seed,
        nodes,
        rng.randint(1, nodes),
        rng.choice((0, 1, 1)),
        faults,
        steps=rng.choice((8, 10_000, 10_000, 10_000)),
        command=rng.random() < 0.1,
        endpoint=rng.random() < 0.1,
        grain=rng.choice((0.2, 0.6, 0.6, 0.6, 0.6, 0.6)),
    )


def _simpler(schedule):
    faults = schedule.faults
    for index, fault in enumerate(faults):
        before, after = faults[:index], faults[index + 1 :]
        yield replace(schedule, faults=before + after)
        if after:  # The later ones keep their times.
            later = after[0]._replace(after=round(after[0].after + fault.after, 2))
            yield replace(schedule, faults=(*before, later, *after[1:]))
        yield replace(schedule, faults=(*before, fault._replace(operation=0), *after))
    yield replace(schedule, spares=0)
    yield replace(schedule, nodes=max(schedule.min_nodes, schedule.nodes - 1))
    for key in ("steps", "command", "endpoint"):
        yield replace(schedule, **{key: getattr(Schedule, key)})


def shrink(schedule, fails):
    for simpler in _simpler(schedule):
        if simpler != schedule and fails(simpler):
            return shrink(simpler, fails)
    return schedule
