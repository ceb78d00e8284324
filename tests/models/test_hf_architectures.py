"""Each causal architecture trains and exports as `transformers` does, or is refused by name."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from testbed import sweep
from testbed.helpers import the_error
from testbed.hf_models import make_tiny

from launch import cli

pytestmark = pytest.mark.slow
CONTEXT = 12
ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
DENSE = """
    llama mistral qwen2 qwen3 gpt2 gpt_neox gptj opt bloom falcon mpt phi phi3 gemma gemma2
    gemma3_text olmo olmo2 stablelm starcoder2 gpt_bigcode cohere granite glm4 smollm3 nemotron
    persimmon biogpt xglm mamba falcon_mamba
"""
ARCHITECTURES = {
    **{kind: {} for kind in (*DENSE.split(), "granitemoe", "deepseek_v3")},
    **dict.fromkeys(("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "gpt_oss"), ROUTED),
    "bert": {"is_decoder": True},
}


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    """Two samples, which make one batch."""
    path = tmp_path_factory.mktemp("tokens") / "tokens.npy"
    np.save(path, np.random.default_rng(0).integers(3, 60, 2 * CONTEXT + 1))
    return path


def recipe(folder, tokens, *more):
    model = ("model=hf", f"model.path={folder}", f"model.context={CONTEXT}", "model.dropout=0")
    data = ("data=tokens", f"data.path={tokens}", "data.vocab_size=60", "data.val_fraction=0")
    one_step = ("train.steps=1", "train.global_batch=2", "train.clip=0", "eval.every=0")
    return [
        *model,
        *data,
        *one_step,
        "optimizer=sgd",
        "optimizer.momentum=0",
        "optimizer.lr=1",
        *more,
    ]


def their_step(folder, tokens, **options):
    """The library's loss, and its model after one step at a rate of 1."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    stream = torch.from_numpy(np.load(tokens))
    inputs = stream[:-1].view(2, -1)
    targets = stream[1:].view(2, -1)
    # Its own loss has no target for the last position, so take from it only what it adds.
    outputs = model(inputs, labels=inputs, use_cache=False)
    plain = F.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), inputs[:, 1:].flatten())
    loss = F.cross_entropy(outputs.logits.flatten(0, 1), targets.flatten()) + outputs.loss - plain
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    return loss.item(), model, inputs


def assert_as_transformers(run, folder, tokens, *overrides, **options):
    run.train(*recipe(folder, tokens, *overrides))
    loss, model, inputs = their_step(folder, tokens, **options)
    assert run.column("loss") == pytest.approx([loss], abs=1e-5)
    assert cli.main(["export", str(run.path)]) == 0
    ours = run.path / "hf"
    theirs = run.path / "theirs"
    model.save_pretrained(theirs)
    assert {file.name for file in theirs.iterdir()} <= {file.name for file in ours.iterdir()}
    # The weights have moved by exactly their gradients.
    weights = [load_file(place / "model.safetensors") for place in (ours, theirs)]
    torch.testing.assert_close(*weights, atol=2e-5, rtol=1e-4)
    settings = [json.loads((place / "config.json").read_text()) for place in (ours, theirs)]
    assert settings[0]["architectures"] == settings[1]["architectures"]
    exported = transformers.AutoModelForCausalLM.from_pretrained(ours)
    logits = [one(inputs, use_cache=False).logits for one in (exported, model)]
    torch.testing.assert_close(*logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_loss_gradients_and_export_are_the_librarys(kind, tokens, new_run, tmp_path):
    assert_as_transformers(
        new_run(), make_tiny(tmp_path / kind, kind, **ARCHITECTURES[kind]), tokens
    )


@pytest.mark.parametrize("kind", ["bert", "roberta", "electra", "xlm"])
def test_a_model_that_sees_its_answers_is_refused(kind, tokens, new_run, tmp_path, capsys):
    folder = make_tiny(tmp_path / kind, kind)
    capsys.readouterr()
    new_run().train(*recipe(folder, tokens), code=2)
    assert f"{folder} is not causal" in the_error(capsys)


def test_a_head_of_its_own_is_kept_though_the_config_says_tied(tokens, new_run, tmp_path):
    folder = make_tiny(tmp_path / "model", "llama", tie_word_embeddings=False)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"tie_word_embeddings": True}))
    (folder / "preprocessor_config.json").write_text("{}")
    assert_as_transformers(run := new_run(), folder, tokens, tie_word_embeddings=False)
    assert (run.path / "hf" / "preprocessor_config.json").exists()


def test_a_change_to_one_rope_parameter_keeps_the_others(tokens, new_run, tmp_path):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0}
    folder = make_tiny(tmp_path / "model", "llama", rope_parameters=rope)
    change = "model.options.rope_parameters.rope_theta=5.0"
    assert_as_transformers(
        new_run(), folder, tokens, change, rope_parameters=rope | {"rope_theta": 5.0}
    )


def test_a_balance_coefficient_that_would_do_nothing_is_refused(tokens, new_run, tmp_path, capsys):
    folder = make_tiny(tmp_path / "model", "mixtral")
    capsys.readouterr()
    new_run().train(*recipe(folder, tokens, "model.options.router_aux_loss_coef=100"), code=2)
    assert "output_router_logits=true" in the_error(capsys)


def test_lora_on_mamba_takes_the_layers_that_it_can(tokens, new_run, tmp_path):
    folder = make_tiny(tmp_path / "model", "mamba")
    run = new_run().train(*recipe(folder, tokens, "model.lora_rank=2"))
    assert run.column("loss") == pytest.approx([their_step(folder, tokens)[0]], abs=1e-5)
    moved = [key for key, value in run.state().items() if "lora_B" in key and value.any()]
    assert {key.split(".")[-4] for key in moved} == {"in_proj", "x_proj"}


def test_a_z_loss_gets_the_logits_however_many_there_are(tokens, new_run, tmp_path):
    folder = sweep.make(tmp_path / "model", "bamba", z_loss_coefficient=0.01)
    run = new_run().train(*recipe(folder, tokens, "train.loss_chunk=4"))
    assert run.column("loss") == pytest.approx([their_step(folder, tokens)[0]], abs=1e-5)
