"""Slow ranks and silent corruption are found, named and got round."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from testbed.helpers import PITSTOP, assert_identical, on_ranks, started, the_error, until
from testbed.user_code import REGRESSION

from launch import cli
from trainer.config.compose import compose
from trainer.health import stragglers
from trainer.training import worker


def slowed(tmp_path, rank, after=8):
    return (
        *("task._target_=testbed.faults.Slowed", "task.seconds=0.08", f"task.slow={rank}"),
        *(
            f"task.after={after}",
            f"task.marker={tmp_path}/slowed",
            "eval.every=0",
            "optimizer.lr=2e-4",
        ),
    )


@pytest.mark.parametrize(
    "layout",
    [
        "ddp",
        pytest.param("fsdp", marks=pytest.mark.slow),
        # Only the pause is slowed, so it has to outweigh ZeRO-3's own work on busy cores.
        pytest.param("deepspeed strategy.zero=3 task.seconds=0.2", marks=pytest.mark.slow),
    ],
)
def test_a_rank_slowed_by_half_is_named_within_30_steps(text, new_run, tmp_path, layout):
    # Rank 0 has a sample more than the others.
    overrides = (*text, *slowed(tmp_path, 1), *f"strategy={layout}".split(), "train.steps=37")
    (event,) = new_run().train(*overrides, ranks=3).events("straggler")
    assert event["rank"] == 1
    assert 1.3 < event["ratio"] < 1.7


@pytest.mark.slow
@pytest.mark.alone  # Beside other work, one of its ranks may really be slower.
def test_a_healthy_run_of_1000_steps_raises_no_alarm(text, new_run):
    run = new_run().train(*text, "train.steps=1000", "log.every=100", ranks=3)
    assert {event["event"] for event in run.lines("events.jsonl")} == {
        "attempt",
        "worker_start",
        "checkpoint",
        "finish",
    }
    assert run.lines("health.jsonl")
    assert all(len(row["own_ms"]) == 3 and "watts" not in row for row in run.lines("health.jsonl"))


@given(st.integers(1, 3), st.integers(2, 9), st.integers(1, 2), st.randoms())
def test_only_ranks_with_the_same_work_are_compared(pp, replicas, tp, draw):
    ranks = pp * replicas * tp
    culprit = draw.randrange(pp * replicas * tp)
    by_stage = np.repeat([draw.uniform(0.1, 1) for _ in range(pp)], replicas * tp)
    judge = stragglers.Stragglers(1.3, tp)
    named = []
    for window in range(20):
        seconds = by_stage * [draw.uniform(1, 1.04) for _ in range(ranks)]
        seconds[draw.randrange(ranks)] *= 3 if window == 3 else 1
        seconds[culprit] *= 1.5 if window >= 10 else 1
        found = stragglers.ratios(seconds, np.ones(ranks), pp, tp)
        named += [(window, rank) for rank in judge.observe(found, seconds)]
    assert named == [(14, culprit)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nodes", "policy", "after"),
    [(3, "spare", 2), (2, "shrink", 1)],
)
def test_a_slow_node_is_replaced_and_the_curve_stays(text, new_run, tmp_path, nodes, policy, after):
    from contextlib import ExitStack

    run = new_run()
    recipe = (*text, "train.steps=5000", "train.global_batch=8")
    cluster = ("launch.nodes=2", "launch.address=127.0.0.1", f"launch.replace={policy}")
    overrides = (*recipe, *slowed(tmp_path, 1), *cluster, f"launch.min_nodes={after}")
    with ExitStack() as stack:
        supervisors = [
            stack.enter_context(
                started(PITSTOP, *run.arguments(*overrides), log=tmp_path / f"{n}.log")
            )
            for n in range(nodes)
        ]
        (benched,) = until(lambda: run.events("node_benched"))
        workers = run.advance(30)
        assert cli.main(["stop", str(run.path)]) == 0
        assert [process.wait(60) for process in supervisors] == [0] * nodes
    assert ("times as long" in benched["reason"], len(workers)) == (True, after)
    assert (len(run.events("straggler")), run.failures()) == (1, [])
    assert len(run.lines("metrics.jsonl")) == run.step
    calm = new_run().train(*recipe, "optimizer.lr=2e-4", f"train.stop_at={run.step}")
    assert run.column("loss") == pytest.approx(calm.column("loss"), abs=1e-5)


FLIPPED = (
    *REGRESSION,
    "model._target_=testbed.faults.Irradiated",
    "train.steps=12",
    "checkpoint.every=4",
)


@pytest.mark.parametrize(
    ("ranks", "more", "odd", "back_to"),
    [
        (3, "model.at=6", 1, 4),
        (2, "model.at=12 model.bit=3", None, 8),
        pytest.param(
            3, "model.at=2 model.late=2 health.checksum_every=1", 1, None, marks=pytest.mark.slow
        ),
    ],
    ids=["majority", "last_step", "before_any_checkpoint"],
)
def test_a_flipped_bit_is_caught_and_the_run_ends_with_the_right_weights(
    new_run, tmp_path, ranks, more, odd, back_to
):
    run = new_run().train(*FLIPPED, *more.split(), f"model.marker={tmp_path}/struck", ranks=ranks)
    assert [event["rank"] for event in run.events("corruption")] == [odd]
    assert [event["step"] for event in run.events("rollback")] == [back_to] * bool(back_to)
    assert run.failures() == [("corruption", 1)] * (not back_to)
    assert_identical(run, new_run().train(*FLIPPED, ranks=ranks))


@pytest.mark.slow
def test_replicas_that_keep_differing_end_the_run(new_run, capsys):
    overrides = (*FLIPPED, "model.at=6", "train.max_rollbacks=0")
    run = new_run().train(*overrides, ranks=2, code=1)
    assert "health.checksum_every=0" in the_error(capsys)
    assert [path.name for path in run.checkpoints()] == ["step_00000004"]


def train_on_unlike_ranks(overrides):
    os.environ["OMP_NUM_THREADS"] = str(int(os.environ["RANK"]) + 1)
    return worker.run(compose(overrides)).step


def test_ranks_with_unlike_cores_keep_the_same_weights(text, new_run):
    overrides = (*text, "model.width=128", "train.steps=4", "train.clip=0.01")
    overrides = new_run().arguments(*overrides, "health.checksum_every=1", ranks=2)[1:]
    assert on_ranks(2, train_on_unlike_ranks, overrides) == [4, 4]
