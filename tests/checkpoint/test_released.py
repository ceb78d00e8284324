"""What earlier releases stored still opens whole. The folders in released/ are never changed."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from testbed.helpers import ROOT, Run

from launch import cli
from trainer.config.compose import compose
from trainer.config.tree import SECTIONS, declared

FOLDER = ROOT / "tests" / "released"
RELEASES = sorted([*FOLDER.glob("format_?"), *FOLDER.glob("format_?_stream")])
assert RELEASES, "pytest would skip the tests of an empty list"


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path, monkeypatch):
    """Its run has stopped at step 4 of 6, on 2 ranks. expected.json is from an unbroken one."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))
    return json.loads((request.param / "expected.json").read_text())


def answer(capsys, *arguments):
    assert cli.main([*arguments, "run", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_every_command_opens_its_run(release, capsys):
    status = answer(capsys, "status")
    assert (status["state"], status["step"], status["checkpoint_step"]) == ("stopped", 4, 4)
    assert status["ledger"]["goodput"] > 0
    assert answer(capsys, "verify")["ok"]
    assert answer(capsys, "eval")["val_loss"] == pytest.approx(status["val_loss"], abs=1e-5)
    assert answer(capsys, "export")["tensors"] == release["tensors"]
    assert answer(capsys, "sample", "--prompt=box", "--tokens=5")["text"].startswith("box")
    assert answer(capsys, "report")


def test_its_run_resumes_on_the_same_curve(release):
    run = Run("run").train(*release["overrides"])
    assert [event["step"] for event in run.events("resume")] == [4]
    assert run.column("loss") == pytest.approx(release["loss"], abs=1e-5)


def test_its_frozen_config_and_all_its_keys_are_still_known(release):
    assert compose([], frozen=release["frozen"]).train.steps == 6
    known = {
        f"{name}.{key}" for name, kinds in SECTIONS.items() for k in kinds for key in declared(k)
    }
    assert set(release["keys"]) <= known


def test_a_run_on_an_iterable_goes_on_through_its_state(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER / "format_5_iterable", tmp_path / "release"))
    expected = json.loads(Path("expected.json").read_text())
    run = Run("run").train(*expected["overrides"])
    assert run.column("loss") == pytest.approx(expected["loss"], abs=1e-5)
    assert int(Path("began_at").read_text()) > 0


def test_a_first_run_goes_on_under_todays_rules_and_says_so(tmp_path, monkeypatch):
    """The first release dropped `system`, `weight`, an `Assistant`'s answer and a linked folder."""
    folder = FOLDER / "format_1_chats"
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "release", symlinks=True))
    overrides = json.loads((folder / "expected.json").read_text())["overrides"]
    run = Run("run")
    assert cli.main(["export", "run", "--output=before.safetensors"]) == 0
    after = run.train(*overrides, "train.stop_at=5").state()
    for name, weight in load_file("before.safetensors").items():
        assert after[f"optimizer.{name}.step"] == 5
        # One step of AdamW moves a weight by about the learning rate.
        assert 0 < (after[f"model.{name}"] - weight).abs().max() < 2e-3
    run.train(*overrides).assert_resumed_at(4, 5)
    assert run.log().count("now give other samples") == 1
