"""The real W&B client, against a stand-in for its server."""

import sys
from pathlib import Path

import pytest
from testbed import wandb_stand_in
from testbed.helpers import DEFAULTS, PITSTOP, Run, command, meanwhile, until
from testbed.user_code import REGRESSION

from trainer.config.schema.training import WandbConfig
from trainer.telemetry.trackers import wandb_may_be_on

WANDB = Path(sys.executable).with_name("wandb")
KEY = "0" * 40


@pytest.fixture
def server():
    with wandb_stand_in.serving() as seen:
        yield seen


@pytest.fixture
def in_home(server, tmp_path):
    """Runs a command as a user with a new home, whose W&B server is the stand-in."""
    env = {"HOME": str(tmp_path), "NETRC": str(tmp_path / ".netrc")}
    env |= {"WANDB_BASE_URL": server.url, "WANDB_ERROR_REPORTING": "false"}
    env["WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL"] = "0.2"
    return lambda *words, code=0: command(*words, cwd=tmp_path, env=env, code=code)


def train(*overrides):
    settings = (*REGRESSION, *DEFAULTS, "wandb.mode=auto", "train.steps=5", "run.dir=run")
    return (PITSTOP, "train", *settings, *overrides)


def mishap(what):
    return ("callbacks.m._target_=testbed.faults.Mishap", f"callbacks.m.what={what}")


@pytest.mark.slow
def test_a_login_sends_all_attempts_to_one_run_that_ends_as_it_did(server, in_home, tmp_path):
    in_home(WANDB, "login", "--no-verify", KEY)
    in_home(*train("train.stop_at=1"))
    assert "that name is taken" in in_home(*train(*mishap("fail")), code=2).stderr
    in_home(*train(*mishap("signal"), "train.steps=100000"), code=75)
    run = Run(tmp_path / "run")
    assert (server.exits, server.preempted) == ([0, 1, 75], True)
    assert list(server.runs) == [run.lines("run.json")[0]["id"]]
    assert {row["step"]: row["loss"] for row in server.rows if "loss" in row} == dict(
        enumerate(run.column("loss"), start=1)
    )


@pytest.mark.slow
def test_a_tracker_that_is_killed_is_started_again_where_it_was(server, in_home, tmp_path):
    in_home(WANDB, "login", "--no-verify", KEY)

    def note_the_first_rows():
        until(lambda: len(server.rows) == 2, 60)
        (tmp_path / "logged").touch()

    with meanwhile(note_the_first_rows):
        done = in_home(*train(*mishap("kill"), "launch.hang_timeout=300"))
    assert "the wandb tracker stopped, and is started again" in done.stdout
    assert [row["step"] for row in server.rows if "loss" in row] == [1, 2, 3, 4, 5]
    assert server.exits == [0]


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["offline", "disabled", None])
def test_wandbs_own_settings_keep_it_from_the_server(setting, server, in_home, tmp_path):
    if setting:
        in_home(WANDB, "login", "--no-verify", KEY)
        in_home(WANDB, setting)
    before = server.requests
    assert "tracker" not in in_home(*train()).stdout
    assert server.requests == before
    assert bool(list(tmp_path.glob("run/wandb/offline-run-*"))) == (setting == "offline")


def test_no_tracker_is_started_where_wandb_has_never_been_set_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", {"HOME": str(tmp_path)})
    assert not wandb_may_be_on(WandbConfig())
    (tmp_path / ".netrc").write_text("machine api.wandb.ai login user password x\n")
    assert wandb_may_be_on(WandbConfig())
