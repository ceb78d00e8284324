"""`pitstop drill` passes what recovers, fails what does not, and touches nothing else."""

import json
import signal
import sys

import psutil
import pytest
from testbed.helpers import PITSTOP, Run, family, gone, started, the_error, until
from testbed.jobs import arriving, render
from testbed.user_code import REGRESSION

from launch import cli
from launch.drill import settings
from launch.drill.records import DrillFolder, Fault
from launch.drill.verdict import judge
from trainer.config.compose import compose

# A script that logs its steps as Pitstop does, and saves its step but not its running total.
COUNTER = """
import json, os, pathlib, time
folder = pathlib.Path(os.environ["PITSTOP_RUN_DIR"])
saved = [int(file.suffix[1:]) for file in folder.glob("saved.*")]
total = 0
for step in range(max(saved, default=0) + 1, 19):
    time.sleep(0.1)
    total += 1
    with (folder / "metrics.jsonl").open("a") as file:
        print(json.dumps({"step": step, "time": time.time(), "loss": 1 / total}), file=file)
    (folder / f"saved.{step}").touch()
"""


def drill(capsys, *arguments, code):
    before = set(psutil.Process().children(recursive=True))
    capsys.readouterr()
    assert cli.main(["drill", *map(str, arguments)]) == code
    assert gone(set(psutil.Process().children(recursive=True)) - before)
    return capsys.readouterr().out


def test_the_demo_passes_and_the_users_run_is_left_alone(tmp_path, capsys):
    user = Run(tmp_path / "run")
    places = (f"run.dir={user.path}", f"checkpoint.dir={tmp_path}/run/saves")
    user.train("experiment=demo", *places, "train.stop_at=12", "eval.samples=4", ranks=2)
    before = user.fingerprint()
    arguments = ("experiment=demo", "launch.nproc=2", "train.device=cpu", "wandb.mode=offline")
    report = json.loads(drill(capsys, "--json", *arguments, *places, code=0))
    assert user.fingerprint() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "run.drill"]
    assert not [*tmp_path.rglob("*wandb*"), *tmp_path.glob("run.drill/**/*.distcp")]
    faulted = Run(f"{report['folder']}/faulted")
    assert faulted.column("loss") == user.column("loss")
    assert faulted.failures() == [("crash", 1), ("hang", 0)]
    assert report["curves"] == {"steps": 12, "gap": 0, "tolerance": 0, "parted_at": None}
    assert [fault["step"] for fault in report["faults"]] == [4, 8]
    for fault, resume in zip(report["faults"], faulted.events("resume"), strict=True):
        assert (fault["source"], fault["repeated"]) == (resume["source"], resume["repeated"])
        assert 0 < fault["noticed_seconds"] <= fault["recovered_seconds"]


def test_a_model_that_keeps_unsaved_state_fails(tmp_path, capsys):
    model = "model._target_=testbed.drilled.Forgetful"
    said = drill(capsys, *REGRESSION, model, "train.device=cpu", f"run.dir={tmp_path}/run", code=1)
    (faulted,) = map(Run, tmp_path.glob("run.drill/*/faulted"))
    step = faulted.events("resume")[0]["step"] + 1
    assert f"the curves part at step {step}, the first step after the killed rank" in said
    assert "state that is not saved" in said
    assert "model testbed.drilled.Forgetful" in said
    assert "agree" not in said


def test_two_nodes_started_by_hand_lose_one_and_go_on(text, tmp_path):
    nodes = ("launch.nodes=2", "launch.min_nodes=1", "launch.address=127.0.0.1")
    own = ("launch.node_timeout=3", "train.device=cpu", f"run.dir={tmp_path}/run")
    words = (PITSTOP, "drill", *text, *nodes, *own)
    logs = (tmp_path / "first", tmp_path / "second")
    with started(*words, log=logs[0]) as first, started(*words, log=logs[1]) as second:
        assert (first.wait(600), second.wait(60)) == (0, 0)
    for log in logs:
        assert "went on without the lost node\nthe curves agree" in log.read_text()
    (faulted,) = map(Run, tmp_path.glob("run.drill/*/faulted"))
    assert faulted.failures() == [("crash", 1), ("hang", 0), ("node_lost", None)]
    assert faulted.column("world_size")[-4:] == [1] * 4


def test_a_recovery_that_fails_fails_the_drill(tmp_path, capsys):
    arguments = (f"run.dir={tmp_path}/run", "launch.max_restarts=0", "--seconds=0.1")
    said = drill(capsys, *arguments, "--", "sleep", "600", code=1)
    assert "the run has failed after the killed rank" in said
    assert "giving up after 0 restarts" in said


def test_a_command_without_metrics_is_restarted_and_no_curves_are_claimed(tmp_path, capsys):
    said = drill(capsys, f"run.dir={tmp_path}/run", "--seconds=1", "--", "sleep", "600", code=0)
    (faulted,) = map(Run, tmp_path.glob("run.drill/*/faulted"))
    assert faulted.failures() == [("crash", 0), ("hang", 0)]
    assert len(faulted.events("worker_start")) == 3
    assert "no curves were compared" in said
    assert "agree" not in said


def test_a_command_that_logs_its_steps_has_its_curves_compared(tmp_path, capsys):
    said = drill(capsys, f"run.dir={tmp_path}/run", "--", sys.executable, "-c", COUNTER, code=1)
    assert "the first step after the killed rank: loss is 1," in said


def test_an_interrupted_drill_fails_and_leaves_no_frozen_process(tmp_path):
    log = tmp_path / "log"
    words = ("drill", f"run.dir={tmp_path}/run", "--seconds=0.1", "--", "sleep", "600")
    with started(PITSTOP, *words, log=log) as process:
        until(lambda: "hung rank on" in log.read_text())
        members = family(process)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 1
        until(lambda: gone(members), 10)
    assert "the drill was interrupted" in log.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("experiment=demo", "--steps=5"), "--steps=5 leaves no room for the faults; use 12"),
        (("experiment=demo", "--tolerance=nan"), "--tolerance must be 0 or more"),
        (("--steps=20", "--", "true"), "--steps is for training"),
        (("--",), "no command follows --"),
        (("experiment=demo", "launch.nodes=2"), "run.dir is not set"),
    ],
)
def test_bad_input_is_refused_and_nothing_written(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["drill", *arguments]) == 2
    assert message in the_error(capsys)
    assert not list(tmp_path.iterdir())


def test_what_the_users_code_writes_into_the_run_goes_to_the_drill():
    diary = ("callbacks.diary._target_=my.Diary", "callbacks.diary.file=${run.dir}/diary")
    data = ("data.path=/shared/run/input.txt", "data.cache=/shared/run/cache")
    shared = ("log.prometheus_port=9400", "launch.endpoint=n1:9500", "run.dir=/shared/run")
    config = settings.moved(compose(["experiment=demo", *diary, *data, *shared]), "/drill")
    assert config.callbacks.entries["diary"].arguments == {"file": "/drill/diary"}
    assert (config.data.path, config.data.cache) == ("/shared/run/input.txt", "/drill/cache")
    assert (config.log.prometheus_port, config.launch.endpoint) == (None, None)


@pytest.mark.parametrize("scheduler", ["slurm", "k8s"])
def test_a_submitted_drill_shares_no_name_or_folder_with_the_run(scheduler):
    own = ("run.dir=/shared/run", "checkpoint.dir=/shared/mine", f"{scheduler}.name=mine")
    arguments = ("--drill", "--steps=20", "experiment=demo", "launch.nodes=2", *own)
    assert arriving(scheduler, *arguments)[:2] == ["drill", "--steps=20"]
    text = render(scheduler, *arguments)
    assert "mine" not in text
    assert text.count("/shared/run") == text.count("/shared/run.drill") > 0


def judged(path, *overrides, cuda=None, off=0.0, early=0.0, restored=3, then="replaced", lost=True):
    """The verdict on six steps with a node lost after the third, which then are `off`."""
    folder = DrillFolder(path)
    folder.create()
    hardware = {"cuda": cuda, "dtype": "bfloat16" if cuda else "float32"}
    for run in (folder.calm, folder.faulted):
        run.path.mkdir()
        (run.path / "environment.json").write_text(json.dumps({"hardware": hardware}))

    def log(run, steps, error):
        for step in steps:
            run.metrics.append({"step": step, "time": 0, "loss": 1 / step + error})

    log(folder.calm, range(1, 7), 0)
    log(folder.faulted, range(1, 4), early)
    if lost:
        end = folder.faulted.metrics.end()
        folder.record(Fault("node_lost", 3, None, "n1", end, then, 1, 2, restored + 1))
        folder.faulted.event("failure", cause="node_lost", rank=None, host="n1", reason="lost")
    log(folder.faulted, range(restored + 1, 7), off)
    return judge(folder, compose(["experiment=demo", *overrides]), ["node_lost"], None, "")


@pytest.mark.parametrize(
    ("overrides", "case", "problem"),
    [
        ((), {}, None),
        ((), {"off": 1e-7}, "part at step 4"),
        ((), {"off": 1e-7, "then": "shrunk"}, None),
        ((), {"off": 1e-3, "then": "shrunk"}, "it had fewer nodes"),
        (("model.dropout=0.1",), {"off": 1e-3, "then": "shrunk"}, None),
        ((), {"cuda": "13.0", "off": 1e-3}, None),
        ((), {"cuda": "13.0", "off": 0.1}, "part at step 4"),
        (("train.deterministic=true",), {"cuda": "13.0", "off": 1e-3}, "part at step 4"),
        ((), {"off": float("nan")}, "loss is not finite"),
        ((), {"early": 0.1}, "part at step 1, before any fault"),
        ((), {"lost": False}, "there was no lost node"),
        ((), {"restored": 0}, "began again from its first step"),
        ((), {"restored": 4}, "has not logged step 4"),
    ],
)
def test_the_verdict_allows_only_rounding_and_needs_a_real_recovery(
    overrides, case, problem, tmp_path
):
    problems = judged(tmp_path, *overrides, **case).problems
    assert problem in "\n".join(problems) if problem else not problems
