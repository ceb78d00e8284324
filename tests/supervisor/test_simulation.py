"""The rendezvous keeps its guarantees in any order of events, on virtual hosts."""

import pytest
from testbed.simulation import Simulator
from testbed.simulation.schedules import Fault, Schedule, draw, shrink

from launch.supervisor.rendezvous.standing import Standing

ASLEEP = Fault(3, "freeze", node=1, lasts=20)
SEEDS = 500


@pytest.fixture
def simulator():
    with Simulator() as entered:
        yield entered


def story(simulator):
    return "\n".join(f"{who} {line}" for _, who, line in simulator.lines)


@pytest.mark.parametrize(
    "first",
    [
        *(pytest.param(n * SEEDS, marks=pytest.mark.slow) for n in range(4)),
        *(pytest.param(n * SEEDS, marks=pytest.mark.soak) for n in range(4, 200)),
    ],
)
def test_drawn_schedules_keep_the_guarantees(simulator, first):
    for schedule in map(draw, range(first, first + SEEDS)):
        assert not simulator.play(schedule), simulator.explain(schedule)


@pytest.mark.parametrize(
    ("schedule", "line"),
    [
        pytest.param(
            Schedule(0, 1, 1, 1, (ASLEEP, Fault(1, "stop"))),
            "has finished or has been stopped",
            id="a spare wakes after a stop",
        ),
        pytest.param(
            Schedule(0, 1, 1, 0, (Fault(3, "freeze", lasts=20), Fault(1, "stop"))),
            "records finish",
            id="a lone node is frozen during a stop",
        ),
        pytest.param(
            Schedule(0, 2, 1, 0, (ASLEEP, Fault(1, "relaunch", 1), *[Fault(5, "signal")] * 2)),
            "was taken over by a launch that has ended",
            id="a node wakes after a later launch",
        ),
        pytest.param(
            Schedule(0, 2, 1, 0, (Fault(3, "full disk", lasts=99), Fault(1, "power off"))),
            "waiting: no node can coordinate: cannot write to /run: No space left on device",
            id="the disk is full for longer than join_timeout and the coordinator is lost",
        ),
        pytest.param(
            Schedule(0, 2, 1, 0, (Fault(2.9, "power off"), Fault(0.1, "stop and do not wait"))),
            "records interrupted",
            id="a stop after the coordinator's loss saves what memory holds",
        ),
        pytest.param(
            Schedule(0, 2, 2, 0, (Fault(3, "power off"), Fault(1, "join")), endpoint=True),
            "h2 starts rank",
            id="the node at the endpoint is replaced",
        ),
    ],
)
def test_an_order_of_events_that_needs_care(simulator, schedule, line):
    assert not simulator.play(schedule), simulator.explain(schedule)
    assert line in story(simulator)


def test_a_lost_coordinator_is_reported_whichever_node_takes_over(simulator):
    for seed in range(20):
        schedule = Schedule(seed, 2, 2, 0, (Fault(3, "power off"), Fault(0.1, "join")))
        assert not simulator.play(schedule), simulator.explain(schedule)
        assert "node lost; restart 1 of 3" in story(simulator), story(simulator)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(60885, id="a node that was cut off takes over and has missed a round"),
        pytest.param(63655, id="a newcomer takes over and the only node that has trained breaks"),
    ],
)
def test_a_rare_schedule_of_the_soak(simulator, seed):
    assert not simulator.play(draw(seed)), simulator.explain(draw(seed))


def test_it_finds_a_node_that_trusts_the_lease_alone_and_shrinks_the_schedule(
    simulator, monkeypatch
):
    monkeypatch.setattr(Standing, "is_overtaken", lambda self: False)

    def overwrites(schedule):
        return (simulator.play(schedule) or [""])[0] == "an earlier launch writes no more"

    noise = (Fault(1, "kill rank"), Fault(1, "lose run.json"))
    faults = (*noise, ASLEEP, Fault(1, "relaunch", 1), *[Fault(5, "signal")] * 2)
    schedule = Schedule(0, 2, 1, 0, faults)
    assert overwrites(schedule)
    assert not set(noise) & set(shrink(schedule, overwrites).faults)


def test_a_seed_always_tells_the_same_story(simulator):
    simulator.play(draw(7))
    first = simulator.lines
    simulator.play(draw(7))
    assert simulator.lines == first
