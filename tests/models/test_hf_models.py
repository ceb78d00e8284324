"""Hugging Face models train as `transformers` computes them, under every engine."""

import json
import shutil
import sys

import numpy as np
import pytest
import transformers
from testbed.helpers import assert_same_curve, the_error
from testbed.hf_models import make_llama, their_loss

from launch import cli
from trainer.config.compose import compose
from trainer.data.batching.order import SampleOrder
from trainer.data.formats import registry
from trainer.utils.seeds import derive_seed

pytestmark = pytest.mark.xdist_group("hf")


def recipe(model, corpus, *more):
    data = (f"data.path={corpus}", "train.global_batch=4", "train.steps=4", "optimizer.lr=1e-4")
    return ["model=hf", f"model.path={model}", "model.context=16", "model.dropout=0", *data, *more]


def assert_faithful(run, overrides, model):
    """The first loss is the library's, and the export gives the last validation loss."""
    data = registry.load(compose(overrides))
    first = SampleOrder(len(data.train), derive_seed(0, "train")).indices(0, 4)
    expected = their_loss(model, *data.train.batch(first, 0, 0))
    assert run.column("loss")[0] == pytest.approx(expected, abs=1e-4)
    assert cli.main(["export", str(run.path)]) == 0
    val = data.val.batch(np.arange(len(data.val)), 0, 0)
    scored = run.column("val_loss")[-1]
    assert their_loss(run.path / "hf", *val) == pytest.approx(scored, abs=1e-4)
    assert abs(their_loss(model, *val) - scored) > 1e-3
    assert transformers.AutoTokenizer.from_pretrained(run.path / "hf").eos_token


def relay(run, overrides):
    run.train(*overrides, "strategy=fsdp", "train.stop_at=2", ranks=2)
    run.train(*overrides, "strategy=deepspeed", "strategy.zero=3", ranks=2)
    run.assert_resumed_at(2)
    return run


def test_a_llama_fine_tunes_under_fsdp_resumes_under_deepspeed_and_exports(
    tiny_llama, corpus, new_run, capsys
):
    overrides = recipe(tiny_llama, corpus)
    run = relay(new_run(), overrides)
    assert [event["step"] for event in run.events("resume")] == [2]
    assert_faithful(run, overrides, tiny_llama)
    assert all(0 < mfu < 1 for mfu in run.column("mfu"))
    assert cli.main(["sample", str(run.path), "--prompt", "box this", "--tokens=3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["text"].startswith("box this")


@pytest.mark.soak
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_so_does_a_real_pretrained_model(name, corpus, new_run):
    overrides = recipe(name, corpus)
    assert_faithful(relay(new_run(), overrides), overrides, name)


@pytest.mark.parametrize(
    ("options", "layout"),
    [
        ({}, "fsdp strategy.tp=2 strategy.pp=2"),
        pytest.param({"pad_token_id": 1}, "fsdp strategy.tp=2", marks=pytest.mark.slow),
        pytest.param(
            {"kind": "qwen2"}, "deepspeed strategy.tp=2 strategy.pp=2", marks=pytest.mark.slow
        ),
        pytest.param(
            {"kind": "qwen3", "head_dim": 8}, "fsdp strategy.pp=2", marks=pytest.mark.slow
        ),
        pytest.param({"kind": "mistral"}, "fsdp strategy.tp=2", marks=pytest.mark.slow),
    ],
)
def test_the_llama_family_splits(options, layout, corpus, new_run, tmp_path):
    model = make_llama(tmp_path / "model", corpus, **options)
    overrides = recipe(model, corpus)
    run = new_run().train(*overrides, *f"strategy={layout}".split(), ranks=2 ** layout.count("=2"))
    assert_same_curve(run, new_run().train(*overrides))
    assert_faithful(run, overrides, model)


@pytest.mark.slow
def test_a_model_whose_files_need_converting_is_loaded_whole(corpus, new_run, tmp_path):
    model = make_llama(tmp_path / "model", corpus, "mixtral", num_local_experts=2)
    overrides = recipe(model, corpus)
    assert_faithful(new_run().train(*overrides), overrides, model)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.context=65", "exceeds this model's 64 positions"),
        ("model.path=./nowhere", "does not exist"),
        ("model.options.num_hiden_layers=1", "did you mean model.options.num_hidden_layers"),
        ("model.options.num_hidden_layers=3", "has no weights for model.layers.2"),
        ("model.lora_targets=[qproj]", "did you mean q_proj"),
    ],
)
def test_a_bad_model_gets_one_message(tiny_llama, corpus, capsys, override, message):
    assert cli.main(["prepare", *recipe(tiny_llama, corpus, "model.lora_rank=1", override)]) == 2
    assert message in the_error(capsys)


def test_a_cut_shard_of_weights_and_a_missing_extra_are_named(
    tiny_llama, corpus, tmp_path, capsys, monkeypatch
):
    shard = max(shutil.copytree(tiny_llama, tmp_path / "model").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-9])
    assert cli.main(["prepare", *recipe(shard.parent, corpus)]) == 2
    assert f"{shard} is missing, cut short" in the_error(capsys)
    monkeypatch.setitem(sys.modules, "peft", None)
    assert cli.main(["prepare", *recipe(tiny_llama, corpus, "model.lora_rank=1")]) == 2
    assert "pip install '.[hf]'" in the_error(capsys)
