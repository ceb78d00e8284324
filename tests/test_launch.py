"""The three ways to start, and what each does about failures."""

import ctypes
import subprocess
import sys
import time

import psutil
import pytest
import torch
from helpers import (
    DEFAULTS,
    PITSTOP,
    Run,
    assert_identical,
    assert_same_curve,
    command,
    on_ranks,
    torchrun,
)
from user_code import REGRESSION

from launch import cli
from trainer import hardware, host, parts, world
from trainer.settings.compose import compose


def test_every_launcher_trains_the_same_run(text, new_run, tmp_path):
    overrides = (*text, *DEFAULTS, "train.steps=9", "eval.every=3", "run.dir=run")
    command(sys.executable, "-m", "trainer", *overrides, "train.stop_at=3", cwd=tmp_path)
    command(*torchrun(2, "-m", "trainer", *overrides, "train.stop_at=6"), cwd=tmp_path)
    done = command(*torchrun(3, "--no-python", PITSTOP, "train", *overrides), cwd=tmp_path)
    run = Run(tmp_path / "run")
    assert run.column("world_size") == [1] * 3 + [2] * 3 + [3] * 3
    assert_same_curve(run, new_run().train(*text, "train.steps=9", "eval.every=3"))
    assert done.stdout.count("step 9/9") == 1


@pytest.mark.parametrize("mistake", ["train.stepz=1", "data.path=missing.txt"])
def test_torchrun_prints_bad_input_once(text, tmp_path, mistake):
    done = command(*torchrun(3, "-m", "trainer", *text, *DEFAULTS, mistake), cwd=tmp_path, code=1)
    assert done.stderr.count("pitstop: error:") == 1
    assert "trainer/" not in done.stderr
    assert not list(tmp_path.iterdir())


def faulty(*settings):
    model = ("model._target_=user_code.Faulty", "model.at=5", *settings)
    return (*REGRESSION, *model, "train.steps=8", "checkpoint.every=2")


def test_torchrun_restarts_into_the_same_default_run_directory(tmp_path):
    overrides = (*faulty("model.how=kill", "model.marker=failed"), *DEFAULTS)
    command(*torchrun(2, "--max-restarts=1", "-m", "trainer", *overrides), cwd=tmp_path)
    (run,) = map(Run, (tmp_path / "runs").iterdir())
    assert run.column("attempt") == [0] * 4 + [1] * 4


@pytest.mark.parametrize(("how", "reason"), [("kill", "SIGKILL"), ("raise", "flat tyre")])
def test_a_failed_rank_is_named_and_the_run_ends_as_if_unbroken(new_run, tmp_path, how, reason):
    overrides = faulty(f"model.how={how}", f"model.marker={tmp_path}/failed")
    run = new_run().train(*overrides, ranks=2)
    (failure,) = run.events("failure")
    assert (failure["rank"], failure["cause"]) == (1, "crash")
    assert reason in failure["reason"]
    assert_identical(run, new_run().train(*overrides, ranks=2))


def test_restarts_without_progress_run_out_and_show_the_traceback_once(new_run, capsys):
    overrides = (*faulty("model.how=raise"), "model.at=2", "launch.max_restarts=2")
    run = new_run().train(*overrides, ranks=2, code=1)
    errors = capsys.readouterr().err
    assert errors.count("Traceback") == 1
    assert "rank 1 failed: ValueError: flat tyre; giving up after 2 restarts" in errors
    assert len(run.events("failure")) == 3
    assert "flat tyre" in (run.path / "logs" / "attempt2_rank1.log").read_text()


def test_a_sweep_gives_each_job_fresh_workers_and_its_own_folder(text, tmp_path):
    sweep = ("--multirun", "optimizer.lr=0.01,0.02", "model=gpt,llama", "train.steps=1")
    assert cli.main(["train", *text, *DEFAULTS, *sweep, f"run.dir={tmp_path}"]) == 0
    runs = [Run(tmp_path / str(job)) for job in range(4)]
    assert [run.column("lr") for run in runs] == [[0.01], [0.01], [0.02], [0.02]]
    assert runs[0].column("loss") == runs[2].column("loss") != runs[1].column("loss")
    assert len({run.events("worker_start")[0]["pid"] for run in runs}) == 4


def test_a_sweep_with_one_bad_job_starts_none(text, tmp_path):
    assert cli.main(["train", "-m", *text, "model.heads=2,3", f"run.dir={tmp_path}"]) == 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stop", ["terminate", "kill"])
def test_ranks_listen_on_loopback_and_end_with_their_supervisor(text, new_run, stop):
    run = new_run()
    arguments = (*text, *DEFAULTS, "train.steps=1000000", "launch.nproc=2", f"run.dir={run.path}")
    supervisor = psutil.Popen([PITSTOP, "train", *arguments], stdout=subprocess.DEVNULL)
    try:
        while not (run.path / "logs" / "attempt0_rank1.log").exists():
            assert supervisor.poll() is None
            time.sleep(0.1)
        family = supervisor.children(recursive=True)
        sockets = [s for process in (supervisor, *family) for s in process.net_connections()]
        assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}
    finally:
        getattr(supervisor, stop)()
    _, alive = psutil.wait_procs(family, timeout=30)
    assert [p for p in alive if p.status() != psutil.STATUS_ZOMBIE] == []


def collectives_and_threads(overrides):
    config = compose(overrides)
    built = parts.build(config, world.join("cpu"), parts.Given(), None)
    built.strategy.step(built.train_loader.batch(0, 8), lr=0.1)
    with torch.profiler.profile() as profile:
        built.strategy.step(built.train_loader.batch(0, 8), lr=0.1)
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    wanted = ("c10d::", "EmbeddingBackward", "aten::_fused_adamw")
    return [e.name for e in events if e.name.startswith(wanted)], torch.get_num_threads()


def test_gradients_are_reduced_once_a_step_during_the_last_backward_pass(text):
    overrides = [*text, "model.width=192", "train.global_batch=8", "train.micro_batch=1"]
    for names, threads in on_ranks(2, collectives_and_threads, overrides):
        backward, reduce, update = "EmbeddingBackward0", "c10d::allreduce_", "aten::_fused_adamw_"
        # Two buckets, the first on its way before the backward pass has reached the embedding.
        assert names == [*[backward] * 3, reduce, backward, reduce, update, update]
        assert threads == max(1, hardware.cores() // 2)


def threads_and_mkls_freedom():
    for count in (1, 3):
        host.set_threads(count)
    library = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")
    return torch.get_num_threads(), library.mkl_serv_get_dynamic()


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs a torch with MKL")
def test_setting_threads_leaves_mkl_free_to_use_fewer():
    assert on_ranks(1, threads_and_mkls_freedom) == [(3, 1)]
