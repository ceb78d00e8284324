"""The three ways to start, and sweeps."""

import ctypes
import sys

import pytest
import torch
from testbed.helpers import (
    DEFAULTS,
    PITSTOP,
    Run,
    assert_same_curve,
    command,
    on_ranks,
    the_error,
    torchrun,
)

from launch import cli
from trainer.config.compose import compose
from trainer.distributed import cpu, devices, world
from trainer.training.setup.components import build_components
from trainer.training.setup.train_state import build_train_state


@pytest.mark.slow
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
@pytest.mark.slow
def test_torchrun_prints_bad_input_once(text, tmp_path, mistake):
    done = command(*torchrun(3, "-m", "trainer", *text, *DEFAULTS, mistake), cwd=tmp_path, code=1)
    assert done.stderr.count("pitstop: error:") == 1
    assert "trainer/" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_sweep_gives_each_job_fresh_workers_and_its_own_folder(text, tmp_path):
    sweep = ("--multirun", "optimizer.lr=0.01,0.02", "model=gpt,llama", "train.steps=1")
    assert cli.main(["train", *text, *DEFAULTS, *sweep, f"run.dir={tmp_path}"]) == 0
    runs = [Run(tmp_path / str(job)) for job in range(4)]
    assert [run.column("lr") for run in runs] == [[0.01], [0.01], [0.02], [0.02]]
    assert runs[0].column("loss") == runs[2].column("loss") != runs[1].column("loss")
    assert len({run.events("worker_start")[0]["pid"] for run in runs}) == 4


def test_a_sweep_with_one_bad_job_starts_none(text, tmp_path, capsys):
    assert cli.main(["train", "-m", *text, "model.heads=2,3", f"run.dir={tmp_path}"]) == 2
    assert "model.heads=3 does not divide" in the_error(capsys)
    assert not list(tmp_path.iterdir())


def collectives_and_threads(overrides):
    config = compose(overrides)
    here = world.init_world("cpu")
    built = build_train_state(config, here, build_components(config, here))
    built.strategy.step(built.train_loader.batch(0, 8), 0.1, logged=False)
    with torch.profiler.profile() as profile:
        built.strategy.step(built.train_loader.batch(0, 8), 0.1, logged=False)
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    wanted = ("c10d::", "EmbeddingBackward", "aten::_fused_adamw")
    return [e.name for e in events if e.name.startswith(wanted)], torch.get_num_threads()


def test_gradients_are_reduced_once_a_step_during_the_last_backward_pass(text):
    overrides = [*text, "model=llama", "model.width=192", "train.global_batch=8"]
    overrides += ["train.micro_batch=1"]
    for names, threads in on_ranks(2, collectives_and_threads, overrides):
        backward = "EmbeddingBackward0"
        reduce = "c10d::allreduce_"
        update = "aten::_fused_adamw_"
        # Two buckets, the first on its way before the backward pass has reached the embedding.
        assert names == [*[backward] * 3, reduce, backward, reduce, update, update]
        assert threads == max(1, devices.cores() // 2)


def threads_and_mkls_freedom():
    for count in (1, 3):
        cpu.set_threads(count)
    library = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")
    return torch.get_num_threads(), library.mkl_serv_get_dynamic()


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs a torch with MKL")
def test_setting_threads_leaves_mkl_free_to_use_fewer():
    assert on_ranks(1, threads_and_mkls_freedom) == [(3, 1)]
