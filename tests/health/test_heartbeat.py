"""How long a rank may go without progress."""

import gc
import re
import threading
import time

import pytest
import torch
from testbed.helpers import on_ranks

from trainer.health.heartbeat import Heartbeat
from trainer.utils.pass_counter import PassCounter


class Rank:
    """A heartbeat on a clock that only the test moves."""

    def __init__(self, earlier=None):
        self.now = 0
        self.heartbeat = Heartbeat(earlier=earlier)
        self.heartbeat._clock = lambda: self.now

    def wait(self, seconds):
        """Returns the time that was allowed for this wait."""
        allowed = self.heartbeat.read().allowed
        self.now += seconds
        return pytest.approx(allowed, abs=4)

    def step(self, *passes):
        """Returns the time that was allowed for each of the passes, given in seconds."""
        self.heartbeat.beat("step")
        self.wait(0.3)
        allowed = []
        for seconds in passes:
            self.heartbeat.pass_counter.mark()
            allowed.append(self.wait(seconds))
        self.heartbeat.pass_counter.mark()
        self.wait(0.3)
        return allowed


def test_the_timeout_is_learnt_from_passes_and_not_from_compilation():
    rank = Rank()
    assert [rank.step(s)[0] for s in (500, 100, 1, 20, 1)] == [1800, 1800, 1000, 60, 200]


def test_a_step_of_many_passes_is_allowed_no_more_than_one_of_few():
    rank = Rank()
    assert [rank.step(*[1] * 66) for _ in range(4)][-1] == [60] * 66


def test_passes_of_minutes_raise_no_alarm():
    rank = Rank()
    assert [rank.step(1, 150, 1) for _ in range(5)][2:] == [[1500] * 3] * 3


def test_a_callback_has_half_an_hour_and_teaches_nothing_about_passes():
    rank = Rank()
    for _ in range(4):
        rank.step(1)
    for allowed in (1800, 9000):
        with rank.heartbeat.in_callback("on_step of the callback upload"):
            assert rank.wait(900) == allowed
        assert rank.step(1) == [60]


def test_without_a_supervisor_a_rank_also_waits_that_long_for_anothers_callback():
    rank = Rank()
    for _ in range(4):
        rank.step(1)
    for rank.heartbeat.judges_alone, allowed in ((False, 60), (True, 1800)):
        with rank.heartbeat.awaiting_callback("on_step of the callback upload"):
            assert rank.wait(1) == allowed


@pytest.mark.parametrize(("seconds", "limit"), [(3, 120), (50, 240), (900, 1800)])
def test_a_restart_is_allowed_what_follows_from_the_start_that_was_seen(seconds, limit):
    first = Rank()
    assert first.wait(seconds) == 1800
    first.step(10, 1)
    first.step(1, 1)
    second = Rank(first.heartbeat.read().durations)
    assert second.wait(1) == limit
    with second.heartbeat.unhurried():  # The first start had no state to load.
        assert second.wait(1) == 1800
    assert second.step(1) == [limit]


def allowed_while_compiling():
    rank = Rank()
    for _ in range(4):
        rank.step(1)
    allowed = [rank.heartbeat.read().allowed]

    def backend(graph, _):
        rank.now += 100
        allowed.append(rank.heartbeat.read().allowed)
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    return allowed


def test_compiling_in_a_later_step_is_no_hang():
    assert on_ranks(1, allowed_while_compiling) == [[60, 1800]]


def idle_behind_a_busy_gpu():
    rank = Rank()
    counter = rank.heartbeat.pass_counter = PassCounter(torch.device("cuda", 0))
    rank.wait(0)
    torch.cuda._sleep(1 << 32)
    for _ in range(5):
        counter.mark()
        rank.heartbeat.beat("step")
        rank.wait(10)
    idle = [rank.heartbeat.read().idle]
    torch.cuda.synchronize()
    return [*idle, rank.heartbeat.read().idle]


@pytest.mark.gpu
def test_only_passes_that_the_gpu_has_reached_are_progress():
    assert on_ranks(1, idle_behind_a_busy_gpu) == [[50, 0]]


def allowed_in_a_callback_behind_a_busy_gpu():
    rank = Rank()
    for _ in range(4):
        rank.step(1)
    rank.heartbeat.pass_counter = PassCounter(torch.device("cuda", 0))
    torch.cuda._sleep(1 << 31)
    with rank.heartbeat.in_callback("on_step of the callback probe"):
        allowed = [rank.heartbeat.read().allowed]
        torch.cuda.synchronize()
        return [*allowed, rank.heartbeat.read().allowed]


@pytest.mark.gpu
def test_a_callback_that_waits_for_the_steps_gpu_gets_only_the_steps_time():
    assert on_ranks(1, allowed_in_a_callback_behind_a_busy_gpu) == [[60, 1800]]


@pytest.mark.slow
def test_a_rank_stuck_in_one_of_80_passes_is_named_within_80_seconds(text, new_run, tmp_path):
    """A step takes 16 s, and ten of those were once allowed."""
    passes = ("train.global_batch=160", "train.micro_batch=1", "train.steps=3", "eval.every=0")
    stuck = (
        "task._target_=testbed.faults.Paced",
        "task.seconds=0.2",
        "task.how=600",
        "task.at=165",
    )
    run = new_run().train(*text, *passes, *stuck, "launch.max_restarts=0", ranks=2, code=1)
    assert run.failures() == [("hang", 1)]
    assert int(re.search(r"no progress for (\d+) s", run.events("failure")[0]["reason"])[1]) < 80


class HangsInARestart:
    """A callback that hangs as it is built for the second time."""

    def __init__(self, folder):
        from trainer.health import heartbeat

        heartbeat._MIN_TIMEOUTS["start"] = 1
        with open(f"{folder}/starts", "a") as starts:  # noqa: PTH123
            starts.write("x")
            earlier = starts.tell() - 1
        if earlier == 1:
            time.sleep(600)

    def on_step(self, run):
        time.sleep(0.3)


@pytest.mark.slow
def test_a_restart_that_hangs_does_not_take_half_an_hour(text, new_run, tmp_path):
    kill = ("task._target_=testbed.faults.Paced", "task.how=kill", "task.at=5", "task.rank=0")
    hang = ("callbacks.hang._target_=health.test_heartbeat.HangsInARestart",)
    more = (f"task.marker={tmp_path}/struck", f"callbacks.hang.folder={tmp_path}", "train.steps=6")
    assert new_run().train(*text, *kill, *hang, *more).failures() == [("crash", 0), ("hang", 0)]


def watched_while_collecting_garbage():
    """The main thread dives and returns, and each collection lets go of the GIL."""
    rank = Rank()
    rank.wait(1)

    def dive(depth):
        return dive(depth - 1) if depth else time.sleep(1e-4)

    def pause(*_):
        if threading.current_thread() is watcher:
            time.sleep(1e-4)

    def watch():
        for _ in range(100):
            places.append(rank.heartbeat.read().place)
            time.sleep(1e-4)

    places = []
    watcher = threading.Thread(target=watch)
    gc.set_threshold(20)
    gc.callbacks.append(pause)
    watcher.start()
    while watcher.is_alive():
        dive(600)
        time.sleep(1e-4)
    return places


def test_looking_at_a_busy_ranks_stack_does_not_crash_it():
    (places,) = on_ranks(1, watched_while_collecting_garbage)
    assert len(places) == 100
    assert any(__file__ in place for place in places)
