"""`attach` under `pitstop exec`, on one node. The references run with no supervisor."""

import json
import os
import signal
import sys

import pytest
import torch
from testbed.helpers import ROOT, meanwhile, the_error, until
from testbed.scripted import ScriptRun

from launch import cli


def output_of(capfd, *line, code=0):
    capfd.readouterr()
    assert cli.main(list(map(str, line))) == code
    return capfd.readouterr().out


@pytest.mark.slow
def test_a_frozen_script_is_named_although_its_peer_fails_when_it_is_killed(tmp_path):
    run = ScriptRun(tmp_path, "loop.py ddp noisy", {7: "late freeze"})
    run.execute()
    assert run.failures() == [("hang", 1)]


def test_a_loop_outlives_a_kill_and_a_hang_and_every_command_knows_its_run(tmp_path, capfd):
    from safetensors.torch import load_file
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = ScriptRun(tmp_path, "loop.py ddp noisy", {7: "late kill", 15: "hang"})
    run.execute("launch.hang_timeout=3", "log.tensorboard=true", "log.every=2")
    assert (run.failures(), run.sources()) == ([("crash", 1), ("hang", 1)], ["snapshot"] * 2)
    assert "mishaps.py" in run.events("failure")[-1]["reason"]
    assert "before_step" in next(run.path.glob("logs/hang_*_rank1.txt")).read_text()
    run.assert_ends_as_undisturbed()
    assert [row["step"] for row in run.rows()] == list(range(2, 27, 2))

    status = json.loads(output_of(capfd, "status", run.path, "--json"))
    assert [status[key] for key in ("state", "step", "steps")] == ["finished", 26, 26]
    assert (status["loss"], status["failure_count"]) == (run.column("loss")[-1], 2)
    assert min(status["ledger"]["seconds"][name] for name in ("training", "recovery")) > 0
    assert "step 26/26 on 2 rank(s)" in output_of(capfd, "status", run.path)
    assert "sound" in output_of(capfd, "verify", run.path)
    output_of(capfd, "report", run.path)
    assert "Loss by step" in (run.path / "report.html").read_text()
    output_of(capfd, "export", run.path)
    torch.testing.assert_close(load_file(run.path / "model.safetensors"), run.result())
    board = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert board.Scalars("loss")[-1].value == pytest.approx(status["loss"])
    for line in (["eval"], ["sample"]):
        assert cli.main([*line, str(run.path)]) == 2
        assert "script" in the_error(capfd)


def test_a_signal_and_stop_save_and_a_launch_on_other_ranks_goes_on(tmp_path):
    run = ScriptRun(tmp_path, "loop.py fsdp", {3: "crawl"})

    def end(how, step):
        until(lambda: run.is_held(3) and run.step >= step)
        how()

    with meanwhile(lambda: end(lambda: os.kill(os.getpid(), signal.SIGUSR1), 3)):
        run.execute("log.every=1", ranks=3, code=75)
    first = run.step
    with meanwhile(lambda: end(run.stop, first + 1)):
        run.execute("log.every=1", ranks=1)
    assert [(e["step"], e["complete"]) for e in run.events("finish")] == [(run.step, False)]
    assert not (tmp_path / "result.pt").exists()
    second = run.step
    run.release(3)
    run.execute()
    run.assert_resumed_at(first, second)
    assert not run.failures()
    run.assert_ends_as_undisturbed(1e-5)


@pytest.mark.slow
def test_what_a_script_does_between_its_loops_counts_once(tmp_path, capfd):
    from safetensors.torch import load_file

    run = ScriptRun(tmp_path, "gan.py", {16: "kill", 25: "kill"}).execute()
    assert run.sources() == ["checkpoint", "snapshot"]
    run.assert_ends_as_undisturbed()
    output_of(capfd, "export", run.path)
    assert load_file(run.path / "model.safetensors").keys() == run.result().keys() - {"scale"}
    saved = {k: v for k, v in run.fingerprint().items() if "/checkpoints/" in k}
    run.execute(ranks=1, code=2)
    assert "needs 2 rank(s), and this launch has 1" in capfd.readouterr().err
    assert saved.items() <= run.fingerprint().items()


@pytest.mark.slow
def test_a_step_that_fails_again_ends_the_run_with_its_snapshot_saved(tmp_path, capfd):
    run = ScriptRun(tmp_path, "loop.py ddp", {9: "raise"}).execute(code=1)
    assert "ZeroDivisionError: every time; the same step has failed" in capfd.readouterr().err
    assert run.failures() == [("crash", 1)] * 2
    assert [int(folder.name[5:]) for folder in run.checkpoints()] == [
        run.events("resume")[0]["step"]
    ]


@pytest.mark.gpu(count=2)
def test_an_fsdp_loop_on_gpus_outlives_a_kill(tmp_path):
    run = ScriptRun(tmp_path, "loop.py fsdp noisy cuda", {15: "kill"}).execute()
    assert (run.failures(), run.sources()) == ([("crash", 1)], ["snapshot"])
    run.assert_ends_as_undisturbed()


@pytest.mark.slow
def test_the_drill_compares_the_curves_of_an_attached_script(tmp_path, capfd):
    script = ROOT / "examples" / "own_script" / "attached_loop.py"
    line = ("drill", f"run.dir={tmp_path}/run", f"checkpoint.dir={tmp_path}/real", "launch.nproc=2")
    said = output_of(capfd, *line, "--", sys.executable, script, "--steps=60", "--pause=0.1")
    assert "all 60 steps are identical" in said
    assert said.count("snapshot") == 2
    assert not (tmp_path / "real").exists()


@pytest.mark.slow
def test_a_second_attach_is_refused_once(tmp_path, capfd):
    twice = "import torch, trainer\nfor _ in 'ab': trainer.attach(model=torch.nn.Linear(1, 1))"
    assert cli.main(["exec", f"run.dir={tmp_path}", "--", sys.executable, "-c", twice]) == 2
    assert "attach has been called before" in the_error(capfd)
