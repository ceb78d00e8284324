"""The run outlives a failing disk, an edit, too little memory and a reader that has left."""

import contextlib
import json
import os
import shutil
import signal
import sys
import time

import psutil
import pytest
from testbed.helpers import (
    Run,
    assert_identical,
    assert_same_curve,
    meanwhile,
    the_error,
    until,
)
from testbed.user_code import REGRESSION

from launch import cli
from trainer.health import failures
from trainer.run import user_code

PACED = ("task._target_=testbed.faults.Paced", "train.steps=40", "eval.every=0")


@pytest.fixture(scope="module")
def unbroken(text, tmp_path_factory):
    return Run(tmp_path_factory.mktemp("unbroken")).train(*text, *PACED)


@contextlib.contextmanager
def out_of_order(folder):
    """Whatever is tried under `folder` fails."""
    away = folder.rename(folder.with_name("away"))
    folder.touch()
    yield
    folder.unlink()
    away.rename(folder)


def test_saves_that_fail_are_tried_again_and_use_no_restart(text, new_run, unbroken, tmp_path):
    run = new_run()
    place = tmp_path / "mount"

    def fail_in_training_then_in_a_restart_and_at_the_end():
        until(lambda: run.events("checkpoint"))
        with out_of_order(place):
            until(lambda: run.events("checkpoint_failed"))
        until(lambda: "saving works again" in run.log())
        (worker,) = run.advance()
        with out_of_order(place):
            os.kill(worker["pid"], signal.SIGKILL)
            until(lambda: len(run.failures()) == 2)
        run.advance()
        with out_of_order(place):
            until(lambda: [e["step"] for e in run.events("checkpoint_failed")].count(40) > 1)

    with meanwhile(fail_in_training_then_in_a_restart_and_at_the_end):
        settings = ("checkpoint.every=4", "launch.max_restarts=1", f"checkpoint.dir={place}")
        run.train(*text, *PACED, *settings, "task.seconds=0.08")
    assert [cause for cause, _ in run.failures()] == ["crash", "save"]
    assert (
        f"warning: cannot save step {run.events('checkpoint_failed')[0]['step']} in {place}"
        in run.log()
    )
    assert "trying again for up to 60.0 min" in run.log()
    shutil.copytree(place, run.path / "checkpoints")
    assert_identical(run, unbroken)


@pytest.mark.parametrize("ended_by", ["a signal", "the limit"])
def test_a_run_that_ends_unsaved_says_what_is_lost(text, new_run, tmp_path, capsys, ended_by):
    run = new_run()
    place = tmp_path / "mount"
    limit = 1 if ended_by == "the limit" else 3600

    def fail_for_good():
        until(lambda: run.events("checkpoint"))
        place.rename(tmp_path / "away")
        until(lambda: run.events("checkpoint_failed"))
        if ended_by == "a signal":
            os.kill(os.getpid(), signal.SIGTERM)

    with meanwhile(fail_for_good):
        settings = ("checkpoint.every=5", f"checkpoint.retry_seconds={limit}", "task.seconds=0.08")
        run.train(*text, *PACED, *settings, f"checkpoint.dir={place}", ranks=2, code=1)
    last = capsys.readouterr().err.splitlines()[-1]
    assert f"cannot save step {run.step} in {place}: No such file" in last
    assert last.endswith(f"{run.step - 5} step(s) since the checkpoint of step 5 are lost")
    assert [path.name for path in (tmp_path / "away").glob("step*")] == ["step_00000005"]


def test_a_purge_of_the_lease_and_of_run_json_costs_nothing(text, new_run, unbroken):
    run = new_run()

    def purge_twice_and_kill():
        for kill in (False, True):
            (worker,) = run.advance(3)
            until(lambda: list(run.path.glob("lease.*")))[0].unlink()
            if kill:
                for name in ("run.json", "config.yaml"):
                    (run.path / name).unlink()
                os.kill(worker["pid"], signal.SIGKILL)

    with meanwhile(purge_twice_and_kill):
        run.train(*text, *PACED, "task.seconds=0.05", "launch.node_timeout=3")
    assert run.failures() == [("crash", 0)]
    assert_identical(run, unbroken)
    first, second = (event["run"] for event in run.events("attempt"))
    assert (second["id"], second["attempt"], run.config()["train"]["steps"]) == (first["id"], 1, 40)


def test_a_killed_rank_is_said_to_have_failed_after_the_last_step_in_the_log(
    text, new_run, tmp_path
):
    fault = ("task.how=kill", "task.at=30", "task.rank=0", f"task.marker={tmp_path}/struck")
    run = new_run().train(*text, *PACED, *fault, "train.stop_at=30")
    assert [event["step"] for event in run.events("failure")] == [29]


def test_a_restart_with_nothing_saved_says_so(text, new_run, tmp_path):
    fault = ("task.how=kill", "task.at=4", "task.rank=0", f"task.marker={tmp_path}/struck")
    run = new_run().train(*text, *PACED, *fault, "train.steps=5", "launch.snapshot_gib=0")
    (resume,) = run.events("resume")
    assert (resume["step"], resume["source"], resume["repeated"]) == (0, "start", 3)
    assert "resuming from step 0 (nothing was saved); 3 step(s) are repeated" in run.log()


def test_a_copied_run_directory_leaves_its_original_alone(text, new_run, tmp_path, capsys):
    place = tmp_path / "saves"
    shared = (*text, "train.steps=6", "checkpoint.keep=1", f"checkpoint.dir={place}")
    original = new_run().train(*shared, "train.stop_at=2")
    copy = Run(shutil.copytree(original.path, tmp_path / "copy"))
    copy.train(*shared, code=2)
    assert f"is a copy of {original.path}" in the_error(capsys)
    # With checkpoints of its own, it is another run.
    apart = Run(shutil.copytree(original.path, tmp_path / "apart"))
    apart.train(*shared, f"checkpoint.dir={shutil.copytree(place, tmp_path / 'own')}")
    apart.assert_resumed_at(2)
    assert (
        len({json.loads((r.path / "run.json").read_text())["id"] for r in (original, apart)}) == 2
    )
    # On another machine, the copy cannot see the original.
    hidden = original.path.rename(tmp_path / "hidden")
    copy.train(*shared, "optimizer.lr=0.1", "train.stop_at=4")
    hidden.rename(original.path)
    assert sorted(path.name for path in place.iterdir()) == ["step_00000002", "step_00000004"]
    original.train(*shared, code=2)
    assert f"saved by a copy of this run directory, in {copy.path}" in the_error(capsys)
    shutil.rmtree(place / "step_00000004")
    original.train(*shared).assert_resumed_at(2)


def test_a_run_directory_that_is_made_anew_owns_all_its_checkpoints(text, new_run, tmp_path):
    run = new_run()
    place = tmp_path / "saves"
    for step in (1, 2):
        run.train(*text, f"checkpoint.dir={place}", f"train.stop_at={step}")
    shutil.rmtree(run.path)
    os.truncate(next(place.glob("step_00000002/rank0*")), 9)
    run.train(*text, f"checkpoint.dir={place}", "train.stop_at=3").assert_resumed_at(1)


def test_a_moved_directory_and_a_deleted_checkpoint_are_called_that(text, new_run, capsys):
    run = new_run()
    moved = Run(run.path.with_name("moved"))
    with meanwhile(lambda: run.advance(7) and run.path.rename(moved.path)):
        settings = ("task.seconds=0.08", "checkpoint.every=2", "launch.node_timeout=1")
        run.train(*text, *PACED, *settings, code=1)
    assert "has been moved or deleted" in the_error(capsys)
    assert not run.path.exists()
    *_, older, newest = moved.checkpoints()
    shutil.rmtree(newest)
    assert cli.main(["status", str(moved.path)]) == 0
    assert f"last checkpoint at step {int(older.name[5:])}\n" in capsys.readouterr().out


def test_output_that_nobody_reads_stops_nothing(text, new_run):
    unread = ("task._target_=testbed.faults.Unread", "launch.hang_timeout=1", "train.steps=8")
    run = new_run().train(*text, *PACED, *unread)
    assert (run.step, run.failures()) == (8, [])
    run = new_run().train(
        *text, *PACED, *unread, "task.prints=true", "launch.max_restarts=0", code=1
    )
    assert run.events("failure")[0]["reason"].startswith("nothing reads its standard output")


def test_a_suspension_in_a_save_is_neither_its_duration_nor_training(text, new_run, tmp_path):
    run = new_run()

    def wake_it():
        rank = psutil.Process(run.advance(1)[0]["pid"])
        until(lambda: rank.status() == psutil.STATUS_STOPPED)
        time.sleep(2)
        rank.resume()

    with meanwhile(wake_it):
        suspended = ("task._target_=testbed.faults.SuspendedInASave", f"task.file={tmp_path}/took")
        run.train(*text, *PACED, *suspended, "task.seconds=0.05", "checkpoint.every=10")
    seconds = run.lines("ledger.jsonl")[-1]["seconds"]
    assert seconds["queueing"] > 1.5 > float((tmp_path / "took").read_text())


MODEL = """
import importlib

from testbed.user_code import Regressor


class Net(Regressor):
    def forward(self, x):
        from mine import parts

        return super().forward(x) * parts.SCALE + importlib.import_module("late").SHIFT
"""


def test_restarts_keep_to_the_launchs_code_and_a_resume_records_an_edit(
    new_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PITSTOP_JOB", "slurm")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    (tmp_path / "mine").mkdir()
    files = {"mine/net.py": MODEL, "mine/parts.py": "SCALE = 1", "late.py": "SHIFT = 0"}

    def write(files):
        for name, content in files.items():
            (tmp_path / name).write_text(content)

    def edit_and_kill():
        until(lambda: run.step > 2)
        write(
            {"mine/net.py": "class Net(", "mine/parts.py": "SCALE = 200", "late.py": "SHIFT = 99"}
        )
        os.kill(run.workers()[0]["pid"], signal.SIGKILL)

    write(files)
    ahead = user_code.digests(user_code.read_ahead({"model": {"_target_": "mine.net.Net"}}))
    assert {"mine/net.py", "mine/parts.py", "testbed/user_code.py"} <= ahead.keys()
    slow = ("callbacks.pace._target_=testbed.faults.Dawdling", "train.steps=17")
    overrides = (*REGRESSION, "model._target_=mine.net.Net", *slow)
    run = new_run()
    with meanwhile(edit_and_kill):
        run.train(*overrides, "train.stop_at=15")
    assert (run.failures(), run.events("code_changed")) == ([("crash", 0)], [])
    write(files)
    assert_identical(
        run, new_run().train(*overrides, "train.stop_at=15", "callbacks.pace.seconds=0")
    )
    write({"mine/parts.py": "SCALE = 1.5"})
    with monkeypatch.context() as slurm:
        slurm.setenv("SLURM_RESTART_COUNT", "1")
        assert not run.train(*overrides, "train.stop_at=16").events("code_changed")
    assert [event["files"] for event in run.train(*overrides).events("code_changed")] == [
        ["mine/parts.py"]
    ]


CRAMPED = ("task._target_=testbed.faults.Cramped", "train.steps=4", "launch.max_restarts=0")


def sizes_tried(run):
    return [(event["was"], event["now"]) for event in run.events("micro_batch_reduced")]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_out_of_memory_halves_the_micro_batch_for_good(text, new_run, device):
    on_device = (f"train.device={device}", "train.precision=fp32", "train.compile=false")
    text = (*text, "eval.every=2")
    run = new_run().train(*text, *CRAMPED, *on_device, "task.room=2", "train.stop_at=2")
    run.train(*text, *CRAMPED, *on_device, "task.room=2")
    assert sizes_tried(run) == [(7, 4), (4, 2)]
    assert run.failures() == [("oom", 0)] * 2
    assert_same_curve(run, new_run().train(*text, *CRAMPED, "task.room=7"))


@pytest.mark.parametrize(
    ("setting", "advice"),
    [("train.micro_batch=4", "set train.micro_batch=2, or null"), ("task.room=0", "already 1")],
)
def test_a_micro_batch_that_cannot_shrink_gets_advice(text, new_run, capsys, setting, advice):
    run = new_run().train(*text, *CRAMPED, "train.global_batch=4", "task.room=2", setting, code=1)
    assert advice in capsys.readouterr().err.splitlines()[-1]
    assert sizes_tried(run) == ([] if "micro" in setting else [(4, 2), (2, 1)])


NCCL_OUT_OF_MEMORY = (
    "NCCL error in: NCCLUtils.cpp:93, unhandled cuda error, NCCL version 2.28.9\n"
    "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
)


@pytest.mark.parametrize(
    ("message", "on_gpu"),
    [
        (f"{NCCL_OUT_OF_MEMORY}Cuda failure 2 'out of memory'", True),
        (f"{NCCL_OUT_OF_MEMORY}Failed to CUDA calloc 536870912 bytes", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes", False),
    ],
)
def test_each_librarys_lack_of_memory_counts(message, on_gpu):
    failure = failures.from_exception(0, 3, RuntimeError(message))
    assert (failure.cause, failure.on_gpu, failure.secondary) == ("oom", on_gpu, False)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(count=2))])
def test_auto_takes_a_leaner_layout_once_the_micro_batch_is_1(text, new_run, device):
    recipe = (*text, "model.width=64", "train.global_batch=4", "train.steps=4", "eval.every=2")
    on_device = (f"train.device={device}", "train.precision=fp32", "train.compile=false")
    starved = ("task._target_=testbed.faults.Starved", "task.error=Failed to CUDA calloc 8 bytes")
    overrides = (*recipe, *on_device, *starved, "strategy=auto", "launch.max_restarts=0")
    run = new_run().train(*overrides, "train.stop_at=2", ranks=2).train(*overrides, ranks=2)
    engines = [event["overrides"][0] == "strategy=ddp" for event in run.events("plan")]
    assert (engines[0], engines[-2:]) == (True, [False, False])
    assert sizes_tried(run)[0] == (2, 1)
    assert_same_curve(run, new_run().train(*recipe), 1e-4)
