"""A run of the last release keeps its classes, its validation split and its preprocessing.

The release's own code has written all of released/format_4_data, which is never changed.
"""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from testbed.helpers import ROOT, Run

from trainer.checkpoint import compatibility
from trainer.checkpoint.format import Manifest
from trainer.config.compose import compose
from trainer.data import History
from trainer.data.formats import registry

FOLDER = ROOT / "tests" / "released" / "format_4_data"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.fixture(autouse=True)
def release(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "release"))
    monkeypatch.syspath_prepend(tmp_path / "release")


def manifest_of(name):
    whole = FOLDER / "runs" / name / "checkpoints/step_00000002/manifest.json"
    return Manifest.decode(
        (whole if whole.exists() else FOLDER / f"manifests/{name}.json").read_bytes()
    )


def sums(source, count):
    inputs, targets = source.batch(np.arange(count), 0, 0)
    inputs = inputs["input_ids"] if isinstance(inputs, dict) else inputs
    return [one.reshape(count, -1).double().sum(1).numpy() for one in (inputs, targets)]


@pytest.mark.parametrize("name", EXPECTED)
def test_its_data_gives_the_samples_that_it_gave(name):
    expected = EXPECTED[name]
    manifest = manifest_of(name)
    config = compatibility.with_choices(compose(expected["overrides"]), manifest.progress)
    compatibility.check_config(manifest, config)
    data = registry.load(config, history=History(manifest.data.labels))
    assert data.info.fingerprint == manifest.data.fingerprint
    assert data.info.labels == manifest.data.labels
    for split in ("train", "val"):
        found = sums(getattr(data, split), len(expected[split][0]))
        np.testing.assert_allclose(found, expected[split], atol=1e-3)


@pytest.mark.parametrize("name", ["spellings", "images"])
def test_it_resumes_on_the_same_curve_and_again_from_todays_checkpoint(name):
    overrides = EXPECTED[name]["overrides"]
    run = Run(f"runs/{name}").train(*overrides, "train.stop_at=3").train(*overrides)
    run.assert_resumed_at(2, 3)
    changed = {key for event in run.events("config_changed") for key in event["changes"]}
    assert not [key for key in changed if key.startswith("data.")]
    assert run.column("loss") == pytest.approx(EXPECTED[name]["loss"], abs=1e-5)
    assert run.column("val_loss")[-1:] == pytest.approx(EXPECTED[name]["val_loss"], abs=1e-5)


def test_its_checkpoint_says_how_it_prepared_images():
    processor = transformers.BitImageProcessor.from_dict(manifest_of("images").data.pixels)
    prepared = processor(Image.new("RGB", (5, 7), "white"), return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(prepared, torch.full((1, 3, 7, 5), (1 - 0.5) / 0.25))
