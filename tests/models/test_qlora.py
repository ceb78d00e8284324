"""LoRA on experts that are spread over ranks, and on a base in 4 bits, against peft's own step."""

import bitsandbytes.functional as bnb
import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from testbed import sweep
from testbed.faults import kill_after
from testbed.helpers import DEFAULTS, Run, on_ranks, the_error

import trainer
from launch import cli
from trainer.config.compose import compose
from trainer.distributed.world import init_world
from trainer.training.setup.components import build_components
from trainer.training.setup.train_state import build_train_state

slow = pytest.mark.slow
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
OPTIONS = {"qwen3_moe": {"moe_intermediate_size": 64}, "gpt_oss": {"layer_types": None}}
OPTIONS["longcat_flash"] = {"head_dim": 8}
STREAM = torch.from_numpy(np.random.default_rng(0).integers(3, 60, 49))
INPUTS = STREAM[:-1].view(4, 12)


def recipe(folder, kind, *more):
    """Each step has the same batch."""
    sweep.make(folder / "base", kind, **SIZES | OPTIONS.get(kind, {}))
    np.save(folder / "tokens.npy", STREAM.numpy())
    model = f"model=hf model.path={folder}/base model.context=12 model.lora_rank=2"
    data = f"data=tokens data.path={folder}/tokens.npy data.vocab_size=60 data.val_fraction=0"
    train = (
        "train.global_batch=4 train.clip=0 eval.every=0 schedule.warmup=0 schedule.decay=constant"
    )
    optimizer = "optimizer=sgd optimizer.momentum=0 optimizer.lr=0.5"
    return [*f"{model} {data} {train} {optimizer}".split(), *more]


def their_base(folder, in_4_bits):
    """bitsandbytes' own layers cannot hold stacked experts, so its functions round the weights."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    for name, weight in model.named_parameters():
        if in_4_bits and name.endswith(("proj", "proj.weight")):
            weight.data = bnb.dequantize_4bit(*bnb.quantize_4bit(weight.data, quant_type="nf4"))
    return model


def loss_of(model):
    return F.cross_entropy(model(INPUTS, use_cache=False).logits.flatten(0, 1), STREAM[1:])


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("qwen3_moe", "strategy=fsdp strategy.ep=2 model.quantize=nf4"),
        pytest.param("gpt_oss", "strategy=fsdp strategy.ep=2", marks=slow),
        pytest.param("qwen3_moe", "strategy=fsdp strategy.ep=2 strategy.tp=2", marks=slow),
        pytest.param("gpt_oss", "strategy=ddp model.quantize=nf4", marks=slow),
        pytest.param("llama", "strategy=fsdp strategy.pp=2 model.quantize=nf4", marks=slow),
    ],
)
def test_peft_takes_the_exported_adapters_to_the_next_steps(kind, layout, new_run, tmp_path):
    overrides = recipe(tmp_path, kind, *layout.split(), "train.steps=4")
    overrides += ["checkpoint.keep=4", *kill_after(2, tmp_path)]
    run = new_run().train(*overrides, ranks=4 if layout.count("p=2") == 2 else 2)
    assert run.events("resume")
    assert cli.main(["export", str(run.path), "--adapter", "--step=1"]) == 0
    base = their_base(tmp_path, "nf4" in layout)
    model = peft.PeftModel.from_pretrained(base, run.path / "adapter", is_trainable=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert run.column("loss")[1:] == pytest.approx(losses, abs=2e-5)
    assert cli.main(["export", str(run.path)]) == 0
    merged = transformers.AutoModelForCausalLM.from_pretrained(run.path / "hf")
    assert loss_of(merged).item() == pytest.approx(loss_of(model).item(), abs=2e-5)


def test_the_base_in_4_bits_is_the_one_that_transformers_loads(new_run, tmp_path):
    class Reads:
        def on_step(self, run):
            seen.update(run.read_weights("*.0.mlp.up_proj.base_layer.weight"))

    seen = {}
    run = new_run()
    overrides = recipe(tmp_path, "llama", "model.quantize=nf4", "train.steps=1", *DEFAULTS)
    trainer.train(*overrides, f"run.dir={run.path}", callbacks=[Reads()])
    (weight,) = seen.values()
    torch.testing.assert_close(
        weight, their_base(tmp_path, True).model.layers[0].mlp.up_proj.weight
    )
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "base", quantization_config=nf4, device_map="cpu"
    )
    assert run.column("loss") == pytest.approx([loss_of(model.train()).item()], abs=2e-5)
    assert abs(run.column("loss")[0] - loss_of(their_base(tmp_path, False)).item()) > 1e-3


@slow
def test_a_layer_whose_weight_is_read_directly_is_not_packed(new_run, tmp_path):
    run = new_run().train(*recipe(tmp_path, "longcat_flash", "model.quantize=nf4", "train.steps=1"))
    assert run.column("loss") == pytest.approx(
        [loss_of(their_base(tmp_path, False)).item()], abs=0.2
    )


def first_step(overrides):
    config = compose(overrides)
    world = init_world("cpu")
    state = build_train_state(config, world, build_components(config, world))
    loss = state.strategy.step(next(state.train_loader.batches(0, 4, 4)), 0.5, True).loss
    weights = state.strategy.weights()
    experts = weights["model.layers.0.mlp.experts.base_layer.base_layer.down_proj"]
    return loss.item(), sum(view.nbytes for _, view in experts.items() if view.dtype == torch.uint8)


@slow
def test_fsdp_in_16_bits_holds_and_gathers_the_packed_bytes(tmp_path):
    layout = ("strategy=fsdp", "train.precision=bf16", "train.activation_checkpointing=true")
    overrides = recipe(tmp_path, "qwen3_moe", "model.quantize=nf4", "launch.nproc=2", *layout)
    expected = loss_of(their_base(tmp_path, True)).item()
    for loss, held in on_ranks(2, first_step, overrides):
        assert loss == pytest.approx(expected, abs=0.02)
        assert held == 4 * 64 * 64 * 4.5 / 8 / 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.lora_rank=0", "needs model.lora_rank"),
        ("strategy=deepspeed", "does not go with DeepSpeed"),
        ("model.pretrained=false", "needs pretrained safetensors"),
    ],
)
def test_what_cannot_be_quantised_is_refused(change, message, tmp_path, capsys):
    overrides = recipe(tmp_path, "llama", "model.quantize=nf4", change)
    capsys.readouterr()
    Run(tmp_path / "run").train(*overrides, code=2)
    assert message in the_error(capsys)
