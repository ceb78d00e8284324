"""On one node, a failure is found, named and survived, and the run ends as if unbroken."""

import functools
import json
import os
import random
import signal
import sys
from pathlib import Path

import psutil
import pytest
from testbed.helpers import (
    DEFAULTS,
    PITSTOP,
    Run,
    assert_identical,
    command,
    family,
    forks,
    gone,
    meanwhile,
    started,
    torchrun,
    until,
)
from testbed.user_code import REGRESSION

from launch import cli

PACED = (
    "task._target_=testbed.faults.Paced",
    "model.dropout=0.1",
    "train.steps=40",
    "eval.every=10",
)


@pytest.fixture(scope="module")
def unbroken(text, tmp_path_factory):
    def train(*overrides, ranks=2):
        return Run(tmp_path_factory.mktemp("unbroken")).train(
            *text, *PACED, *overrides, ranks=ranks
        )

    return functools.cache(train)


@pytest.fixture
def fault(tmp_path):
    return lambda how, at=12, rank=1: (
        f"task.how={how}",
        f"task.at={at}",
        f"task.rank={rank}",
        f"task.marker={tmp_path}/struck",
    )


def sources(run):
    return [event["source"] for event in run.events("resume")]


@pytest.mark.parametrize(
    ("how", "rank", "cause", "reason"),
    [
        ("kill", 0, "crash", "killed by SIGKILL"),
        ("raise", 1, "crash", "ValueError: flat tyre"),
        ("freeze", 1, "hang", "frozen"),
        (600, 2, "hang", "faults.py"),
    ],
)
def test_the_culprit_is_named_and_a_replica_carries_on(
    text, new_run, unbroken, fault, capfd, how, rank, cause, reason
):
    run = new_run().train(*text, *PACED, *fault(how, rank=rank), "launch.hang_timeout=2", ranks=3)
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith(f"pitstop: rank {rank} on ")
    assert reason in line
    assert (run.failures(), sources(run)) == ([(cause, rank)], ["replica"])
    assert [row["step"] for row in run.lines("metrics.jsonl") if "loss" in row] == [*range(1, 41)]
    assert_identical(run, unbroken(ranks=3))
    if cause == "hang":
        (stacks,) = (run.path / "logs").glob(f"hang_*_rank{rank}.txt")
        assert "faults.py" in stacks.read_text()


@pytest.mark.parametrize(("ranks", "rank"), [(3, 0), (2, 1)])
def test_the_rank_that_skips_a_collective_is_named(text, new_run, unbroken, fault, ranks, rank):
    skipping = ("task._target_=testbed.faults.Meeting", *fault("skip", rank=rank))
    run = new_run().train(*text, *PACED, *skipping, "launch.hang_timeout=2", ranks=ranks)
    assert run.failures() == [("hang", rank)]
    assert_identical(run, unbroken(ranks=ranks))


def test_what_a_killed_rank_has_forked_is_gone_before_the_next_round(
    text, new_run, fault, tmp_path
):
    forking = ("task._target_=testbed.faults.Forking", f"task.pid_file={tmp_path}/pid")
    run = new_run().train(*text, *PACED, *forking, *fault("kill", rank=0))
    assert run.failures() == [("crash", 0)]


def test_a_slow_start_a_slow_step_and_a_long_evaluation_cause_no_restart(
    text, new_run, fault, tmp_path
):
    overrides = (*text, *PACED, "train.steps=6", "train.micro_batch=4", "eval.samples=48")
    slow = ("task.scoring=0.4", "launch.hang_timeout=1", *fault(2.5, at=1))
    assert not new_run().train(*overrides, *slow, ranks=2).failures()
    assert (tmp_path / "struck").exists()
    assert not new_run().train(*overrides, "task.how=3", "task.at=5", ranks=2).failures()


@pytest.mark.slow
def test_a_step_that_takes_most_of_the_timeout_is_no_hang_in_a_sharded_run(text, new_run, fault):
    """The run goes on for longer than the timeout, so a heartbeat that has stopped would show."""
    slow = ("train.steps=30", "task.seconds=0.25", "launch.hang_timeout=4", *fault(2.2, at=6))
    assert not new_run().train(*text, *PACED, "strategy=fsdp", *slow, ranks=3).failures()


@pytest.mark.parametrize(
    "layout",
    [
        "strategy=fsdp",
        "strategy=deepspeed strategy.zero=3 train.precision=bf16",
        pytest.param("strategy=deepspeed strategy.zero=2", marks=pytest.mark.slow),
        pytest.param("strategy=deepspeed strategy.pp=2", marks=pytest.mark.slow),
        pytest.param("strategy=fsdp strategy.pp=2", marks=pytest.mark.slow),
        pytest.param("strategy=fsdp strategy.tp=2", marks=pytest.mark.slow),
    ],
)
def test_shards_come_back_from_snapshots(text, new_run, unbroken, fault, layout):
    settings = (*layout.split(), "train.micro_batch=4")
    at = 64 if "p=2" in layout else 32
    run = new_run().train(
        *text, *PACED, *settings, *fault("kill", at), "task.seconds=0.02", ranks=2
    )
    assert (run.failures(), sources(run)) == ([("crash", 1)], ["snapshot"])
    assert_identical(run, unbroken(*settings))


def test_snapshots_that_do_not_fit_turn_off_and_the_disk_serves(text, new_run, unbroken, fault):
    settings = ("launch.snapshot_gib=1e-6", "checkpoint.every=5", "task.seconds=0.03")
    run = new_run().train(*text, *PACED, *settings, *fault("kill", at=34), ranks=2)
    assert run.events("snapshots_off")
    assert sources(run) == ["checkpoint"]
    assert_identical(run, unbroken())


def test_a_replica_has_the_buffers_from_before_the_broken_step(images, new_run, fault):
    overrides = (
        *images,
        "model=torchvision",
        "task._target_=testbed.faults.Paced",
        "train.steps=4",
    )
    overrides += ("eval.every=0", "optimizer=sgd")
    run = new_run().train(*overrides, *fault("kill", at=3, rank=0), ranks=2)
    assert sources(run) == ["replica"]
    assert_identical(run, new_run().train(*overrides, ranks=2))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_second_fault_during_recovery(text, new_run, unbroken, strategy):
    run = new_run()

    def strike_twice():
        victim = run.advance(20)[0]
        old = forks(psutil.Process())
        os.kill(victim["pid"], signal.SIGKILL)
        until(lambda: [fork for fork in forks(psutil.Process()) if fork not in old])[0].kill()

    with meanwhile(strike_twice):
        run.train(*text, *PACED, f"strategy={strategy}", "task.seconds=0.04", ranks=2)
    assert [cause for cause, _ in run.failures()] == ["crash", "crash"]
    assert run.events("resume")[-1]["step"] > 0
    assert_identical(run, unbroken(f"strategy={strategy}"))


def test_a_store_that_dies_is_a_crash_and_no_hang(text, new_run, unbroken):
    run = new_run()
    with meanwhile(lambda: run.advance() and forks(psutil.Process())[-1].kill()):
        run.train(*text, *PACED, "task.seconds=0.03", ranks=2)
    assert [event["reason"] for event in run.events("failure")] == ["its store's process has ended"]
    assert_identical(run, unbroken())


def test_an_error_that_repeats_at_a_step_ends_the_run_with_its_traceback(new_run, capfd):
    run = new_run().train(*REGRESSION, "data._target_=testbed.faults.Pothole", ranks=2, code=1)
    errors = capfd.readouterr().err
    assert errors.count("Traceback") == 1
    assert 'raise ValueError("flat tyre")' in errors
    assert "the same step has failed this way before" in errors
    assert len(run.failures()) == 2


def test_the_budget_refills_with_progress_and_outlives_the_supervisor(text, new_run, capsys):
    overrides = (*text, *PACED, "train.steps=12", "task.how=kill", "launch.max_restarts=1")
    assert len(new_run().train(*overrides, "task.at=4", ranks=2).failures()) == 3
    stuck = new_run().train(*overrides, "task.at=1", ranks=2, code=1)
    assert "giving up after 1 restarts" in capsys.readouterr().err
    assert len(stuck.failures()) == 2
    assert len(stuck.train(*overrides, "task.at=1", ranks=2, code=1).failures()) == 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_and_exits_75(text, new_run, unbroken, number):
    run = new_run()
    with meanwhile(lambda: run.advance() and os.kill(os.getpid(), number)):
        run.train(*text, *PACED, "task.seconds=0.1", ranks=2, code=75)
    assert int(run.checkpoints()[-1].name[5:]) == run.step < 40
    assert_identical(run.train(*text, *PACED, ranks=2), unbroken())


def test_a_signal_cuts_an_evaluation_short_and_the_resume_makes_up_for_it(text, new_run, unbroken):
    run = new_run()
    with meanwhile(lambda: until(lambda: run.step == 10) and os.kill(os.getpid(), signal.SIGTERM)):
        run.train(*text, *PACED, "task.scoring=0.5", ranks=2, code=75)
    assert not run.rows("val_loss")
    assert run.train(*text, *PACED, ranks=2).column("val_loss") == unbroken().column("val_loss")


def test_pitstop_stop_saves_and_exits_0(text, new_run, unbroken, capsys):
    run = new_run()
    with meanwhile(lambda: run.advance() and run.stop()):
        run.train(*text, *PACED, "task.seconds=0.1", ranks=2)
    assert f"stopped at step {run.step}" in capsys.readouterr().out
    assert int(run.checkpoints()[-1].name[5:]) == run.step < 40
    assert_identical(run.train(*text, *PACED, ranks=2), unbroken())


@pytest.mark.slow
def test_a_killed_supervisor_leaves_nothing_behind(text, new_run, unbroken, tmp_path):
    run = new_run()
    settings = ("task.seconds=0.1", "loader.workers=1", "checkpoint.every=5")
    arguments = run.arguments(*text, *PACED, *settings, ranks=2)
    with started(PITSTOP, *arguments, log=tmp_path / "log") as supervisor:
        workers = run.advance(8)
        everyone = family(supervisor)
        assert not [m for m in supervisor.memory_maps() if "libtorch" in m.path]
        sockets = [s for process in everyone for s in process.net_connections()]
        assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}
        named = {m.path for p in everyone for m in p.memory_maps() if "/dev/shm" in m.path}
        inodes = shared_inodes(everyone)
        os.kill(workers[1]["pid"], signal.SIGSTOP)
        supervisor.kill()
        until(lambda: gone(everyone), 30)
    assert named
    assert not [file for file in os.scandir("/dev/shm") if file.inode() in inodes]
    assert_identical(run.train(*text, *PACED, ranks=2), unbroken())


def shared_inodes(processes):
    maps = (Path(f"/proc/{process.pid}/maps").read_text() for process in processes)
    return {int(x.split()[4]) for text in maps for x in text.splitlines() if "/dev/shm" in x}


@pytest.mark.slow
def test_a_scheduler_may_signal_every_process(text, new_run, tmp_path):
    run = new_run()
    arguments = run.arguments(*text, *PACED, "task.seconds=0.2", "loader.workers=1", ranks=2)
    with started(PITSTOP, *arguments, log=tmp_path / "log") as supervisor:
        run.advance()
        for process in family(supervisor):
            process.terminate()
        assert supervisor.wait(60) == 75
    assert not run.failures()
    assert int(run.checkpoints()[-1].name[5:]) == run.step


@pytest.mark.slow
@pytest.mark.parametrize("how", ["kill", 600])
def test_torchrun_restarts_after_a_kill_and_after_a_hang(text, unbroken, fault, tmp_path, how):
    overrides = (*text, *PACED, *DEFAULTS, *fault(how), "checkpoint.every=5")
    restarting = torchrun(2, "--max-restarts=1", "-m", "trainer")
    command(*restarting, *overrides, "launch.hang_timeout=2", cwd=tmp_path)
    (run,) = map(Run, (tmp_path / "runs").iterdir())
    assert run.column("attempt")[-1] == 1
    assert_identical(run, unbroken())


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_saves_without_our_supervisor(text, new_run, tmp_path, ranks):
    run = new_run()
    launcher = torchrun(2) if ranks > 1 else [sys.executable]
    arguments = run.arguments(*text, *PACED, "task.seconds=0.2")[1:]
    with started(*launcher, "-m", "trainer", *arguments, log=tmp_path / "log") as process:
        run.advance()
        process.terminate()
        assert process.wait(60) == (1 if ranks > 1 else 75)
    assert int(run.checkpoints()[-1].name[5:]) == run.step < 40


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_a_soak_of_faults_under_ddp_ends_with_the_right_weights(text, new_run, tmp_path):
    run = new_run()
    draw = random.Random(0)
    usage = []
    overrides = (*text, *PACED, "train.steps=1000000", "eval.every=50")
    settings = ("checkpoint.every=7", "launch.hang_timeout=1", "launch.max_restarts=20")
    arguments = run.arguments(*overrides, *settings, "task.seconds=0.02", ranks=2)
    with started(PITSTOP, *arguments, log=tmp_path / "log") as supervisor:
        for _ in range(200):
            ranks = [psutil.Process(worker["pid"]) for worker in run.advance(draw.randint(3, 12))]
            everyone = family(supervisor)
            lasting = [process for process in everyone if process not in ranks]
            memory = sum(process.memory_info().rss for process in lasting)
            usage.append((len(everyone), sum(process.num_fds() for process in lasting), memory))
            how = draw.choice(["kill", "kill", "all", "freeze", "segv", "term", "twice"])
            numbers = {"freeze": signal.SIGSTOP, "segv": signal.SIGSEGV, "term": signal.SIGTERM}
            for rank in ranks if how == "all" else [draw.choice(ranks)]:
                rank.send_signal(numbers.get(how, signal.SIGKILL))
            until(lambda ranks=ranks: gone(ranks))
            if how == "twice":
                until(lambda known=everyone: [p for p in family(supervisor) if p not in known])[
                    0
                ].kill()
        run.advance()
        assert cli.main(["stop", str(run.path)]) == 0
        assert supervisor.wait(60) == 0
    early, late = (
        [max(column) for column in zip(*part, strict=True)] for part in (usage[10:50], usage[-40:])
    )
    print(
        "processes, descriptors, bytes:", json.dumps([early, late]), len(run.failures()), run.step
    )
    assert late[0] <= early[0]
    assert late[1] <= early[1]
    assert late[2] <= 1.01 * early[2]
    assert_identical(run, new_run().train(*overrides, f"train.stop_at={run.step}", ranks=2))
