"""A Hugging Face run of the last release keeps its model's class, its dropout and its adapters.

Each has stopped at step 3 of 6. expected.json has the losses of an unbroken run, and the logits of
that release's own export.
"""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from testbed.helpers import DEFAULTS, ROOT, Run

import trainer
from launch import cli
from trainer.run.directory import RunDir

# What the run has to be given as ordinary values, and what its export has to say.
CASES = {
    "bart": ({"auto_class": "AutoModelForCausalLM"}, {"decoder_layerdrop": 0.2}),
    "experts": ({"lora_experts": False}, {}),
    "tags": ({}, {"problem_type": "multi_label_classification", "num_labels": 3}),
}


@pytest.mark.parametrize("name", CASES)
def test_it_exports_as_it_did_and_resumes_on_its_curve(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / f"tests/released/format_4_{name}", tmp_path / "copy"))
    release = json.loads(Path("expected.json").read_text())
    choices, settings = CASES[name]
    assert cli.main(["export", "run"]) == cli.main(["export", "run", "--adapter"]) == 0
    auto = release["auto_class"]
    merged = getattr(transformers, auto).from_pretrained("run/hf")
    adapted = getattr(peft, auto.replace("Auto", "AutoPeft")).from_pretrained("run/adapter")
    for model in (merged, adapted):
        logits = model(torch.tensor([[4, 5, 6]]), use_cache=False).logits.flatten()
        assert logits[-len(release["logits"]) :].tolist() == pytest.approx(
            release["logits"], abs=1e-5
        )
    assert {key: getattr(merged.config, key) for key in settings} == settings

    for stop in (4, 6):  # The second resume starts from a checkpoint in today's format.
        trainer.train(*release["overrides"], *DEFAULTS, "run.dir=run", f"train.stop_at={stop}")
    run = Run("run")
    run.assert_resumed_at(3, 4)
    # LayerDrop skips one of BART's layers in step 5, and that release updated it all the same.
    same = 5 if name == "bart" else 6
    assert run.column("loss")[:same] == pytest.approx(release["loss"][:same], abs=1e-5)
    assert choices.items() <= RunDir("run").config()["model"].items()


def test_a_new_run_that_starts_from_its_weights_takes_its_adapters_too(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released/format_4_experts", tmp_path / "copy"))
    overrides = json.loads(Path("expected.json").read_text())["overrides"]
    for stop in (1, 2):
        start = ("train.init_from=run", "run.dir=new", f"train.stop_at={stop}")
        trainer.train(*overrides, *DEFAULTS, *start)
    Run("new").assert_resumed_at(1)
    assert RunDir("new").config()["model"]["lora_experts"] is False
