"""Which rank a hang is held against."""

import pytest

from launch.supervisor.rendezvous.restarts import Restarts
from launch.supervisor.rendezvous.watchdog import find_hang
from trainer.config.schema.placement import LaunchConfig
from trainer.health.rank_status import RankStatus

INSIDE = {"gpu_behind": True, "in_collective": True}


def readings(*ranks):
    still = {"idle": 99, "allowed": 60, "place": "loop.py:1"}
    return [
        vars(RankStatus(**still | fields)) | {"rank": rank, "silent": False, "frozen": False}
        for rank, fields in enumerate(ranks)
    ]


def test_the_rank_behind_in_its_collectives_is_the_culprit():
    # Rank 2 waits for 3 in their tensor group, and rank 0 for 2 in their data group.
    counts = [{"t0": 8, "d0": 5}, {"t0": 8, "d1": 5}, {"t1": 8, "d0": 4}, {"t1": 7, "d1": 4}]
    ranks = readings(*({"collectives": one} for one in counts))
    assert find_hang(ranks).rank == 3
    ranks[1]["idle"] = 1
    assert find_hang(ranks) is None


def test_a_gpu_that_waits_inside_a_collective_is_never_the_culprit():
    # A middle stage of a pipeline has made more transfers than the ends that wait for it.
    end = INSIDE | {"collectives": {"pp": 10}}
    hang = find_hang(readings(end, {"gpu_behind": True, "collectives": {"pp": 19}}, end))
    assert (hang.rank, hang.secondary) == (1, False)
    assert "its GPU has not reached its next collective" in hang.reason


@pytest.mark.parametrize(
    "ranks",
    [
        [INSIDE, INSIDE, INSIDE | {"place": "elsewhere.py:2"}],
        [{"gpu_behind": True}, {"gpu_behind": True, "beats": 5}],
        [{"waiting": False}] * 3,
    ],
    ids=["the network", "no starts on record", "all in their data"],
)
def test_a_tie_names_nobody_and_shuts_out_no_node(ranks):
    hang = find_hang(readings(*ranks))
    restarts = Restarts()
    assert hang.rank is None
    assert "no rank stands out" in hang.reason
    for _ in range(5):
        restarts.judge(hang, LaunchConfig(max_restarts=9), dispensable=True)
    assert not restarts.unreliable(LaunchConfig())


def test_ranks_that_stall_together_are_named_only_if_they_share_a_node():
    stuck = {"waiting": False}
    assert find_hang(readings({}, {}, stuck, stuck), ranks_per_node=2).rank == 2
    assert find_hang(readings({}, stuck, stuck, {}), ranks_per_node=2).rank is None
