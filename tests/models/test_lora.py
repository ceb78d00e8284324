"""LoRA saves only its adapters, knows its base by content, and exports what peft loads."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from testbed.faults import kill_after
from testbed.helpers import ROOT, Run, assert_same_curve, on_ranks, the_error
from testbed.hf_models import make_llama

from launch import cli
from trainer.config.compose import compose
from trainer.data.formats import registry
from trainer.distributed.world import init_world
from trainer.training.setup.components import build_components
from trainer.training.setup.train_state import build_train_state

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def chats(corpus, tmp_path_factory):
    lines = corpus.read_text().splitlines()[:40]
    path = tmp_path_factory.mktemp("chats") / "chats.jsonl"
    with path.open("w") as file:
        for question, answer in zip(lines[::2], lines[1::2], strict=True):
            turns = [
                {"role": "user", "content": question},
                {"role": "assistant", "content": answer},
            ]
            print(json.dumps({"messages": turns}), file=file)
    return path


def recipe(model, chats, *more):
    own = ("model=hf", f"model.path={model}", "model.context=64", "model.dropout=0")
    train = ("model.lora_rank=4", "train.global_batch=4", "train.steps=4", "optimizer.lr=3e-3")
    return [*own, "data=jsonl", f"data.path={chats}", *train, "schedule.warmup=0", *more]


@torch.no_grad()
def assert_peft_agrees(run, overrides, base):
    """Both exports give the run's validation loss, which the base alone does not."""
    val = registry.load(compose(overrides)).val
    inputs, targets = val.batch(np.arange(len(val)), 0, 0)

    def loss(model):
        return F.cross_entropy(model(inputs).logits.flatten(0, 1), targets.flatten()).item()

    def load(folder):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    scored = pytest.approx(run.column("val_loss")[-1], abs=1e-4)
    assert cli.main(["export", str(run.path), "--adapter"]) == 0
    assert cli.main(["export", str(run.path)]) == 0
    model = load(base)
    assert loss(model) != scored
    assert loss(peft.PeftModel.from_pretrained(model, run.path / "adapter")) == scored
    assert loss(load(run.path / "hf")) == scored


@pytest.mark.parametrize(
    "base",
    [
        "llama",
        pytest.param("gpt2", marks=slow),
        pytest.param("mixtral", marks=slow),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.soak),
    ],
)
def test_a_run_is_killed_resumes_under_another_engine_and_peft_agrees(
    base, corpus, chats, new_run, tmp_path
):
    if "/" not in base:
        base = make_llama(tmp_path / "model", corpus, base)
    overrides = recipe(base, chats, "train.steps=5")
    killer = kill_after(2, tmp_path)
    run = new_run().train(*overrides, *killer, "strategy=fsdp", "train.stop_at=3", ranks=2)
    assert run.failures()
    run.train(*overrides, *killer, "strategy=deepspeed", "strategy.zero=3", ranks=2)
    assert run.events("resume")[-1]["step"] == 3
    assert all(".lora_" in key for key in run.state())
    unbroken = new_run().train(*overrides)
    assert run.column("loss") == pytest.approx(unbroken.column("loss"), abs=1e-4)
    assert_peft_agrees(run, overrides, base)


@pytest.mark.parametrize(
    ("layout", "more"),
    [
        pytest.param("fsdp", (), marks=slow),
        pytest.param("deepspeed", (), marks=slow),
        pytest.param(
            "fsdp", ("model.lora_dropout=1e-9", "model.lora_targets=[v_proj,o_proj]"), marks=slow
        ),
    ],
)
def test_tensor_parallelism_cuts_the_adapters_of_qwen3(
    layout, more, corpus, chats, new_run, tmp_path
):
    overrides = recipe(make_llama(tmp_path / "model", corpus, "qwen3", head_dim=8), chats, *more)
    run = new_run().train(*overrides, f"strategy={layout}", "strategy.tp=2", ranks=2)
    whole = new_run().train(*overrides)
    assert_same_curve(run, whole)
    torch.testing.assert_close(run.state(), whole.state(), atol=1e-4, rtol=0)


def test_a_base_may_move_and_may_not_change_or_go(tiny_llama, chats, new_run, tmp_path, capsys):
    base = shutil.copytree(tiny_llama, tmp_path / "base")
    run = new_run().train(*recipe(base, chats, "train.stop_at=1"))
    moved = base.rename(tmp_path / "moved")
    capsys.readouterr()
    run.train(*recipe(base, chats), code=2)
    assert "holds only LoRA adapters, and needs the model" in the_error(capsys)
    # The same tensors in one file are the same model.
    shards = sorted(moved.glob("model*.safetensors*"))
    tensors = {k: v.clone() for f in shards if f.suffix != ".json" for k, v in load_file(f).items()}
    for file in shards:
        file.unlink()
    save_file(tensors, moved / "model.safetensors")
    run.train(*recipe(moved, chats, "train.stop_at=2")).assert_resumed_at(1)
    tensors["model.norm.weight"][0] += 1
    save_file(tensors, moved / "model.safetensors")
    capsys.readouterr()
    for command in (run.arguments(*recipe(moved, chats)), ["export", str(run.path)]):
        assert cli.main(command) == 2
        assert "are not those that they were trained on" in the_error(capsys)
    assert run.step == 2


def held_types(overrides):
    config = compose(overrides)
    world = init_world("cpu")
    state = build_train_state(config, world, build_components(config, world))
    state.strategy.step(next(state.train_loader.batches(0, 4, 4)), 1e-3, logged=False)
    return {
        (".lora_" in name, view.dtype)
        for name, shards in state.strategy.weights().items()
        for view in shards.values()
        if "norm" not in name
    }


@pytest.mark.parametrize(
    "layout",
    [
        "ddp",
        pytest.param("fsdp", marks=slow),
        pytest.param("deepspeed strategy.zero=2", marks=slow),
        pytest.param("deepspeed strategy.zero=3", marks=slow),
    ],
)
def test_frozen_weights_are_held_in_16_bits_when_training_is(layout, tiny_llama, chats):
    overrides = recipe(tiny_llama, chats, "train.precision=bf16", *f"strategy={layout}".split())
    assert on_ranks(1, held_types, overrides) == [{(True, torch.float32), (False, torch.bfloat16)}]


def test_a_run_of_the_first_release_goes_on_with_the_base_in_its_checkpoints(tmp_path, monkeypatch):
    folder = ROOT / "tests" / "released" / "format_1_lora"
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "release"))
    release = json.loads((folder / "expected.json").read_text())
    run = Run("run").train(*release["overrides"])
    run.assert_resumed_at(4)
    assert run.column("loss") == pytest.approx(release["loss"], abs=1e-5)
    assert any(".base_layer." in key for key in run.state())
    assert_peft_agrees(run, [*release["overrides"], "data.val_from=end"], "base")
