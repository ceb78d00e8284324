"""Trains a tiny model of each architecture under each axis, and compares it with `transformers`.

`python -m testbed.sweep` runs all of it, and writes the table in docs/models.md.
"""

import contextlib
import copy
import inspect
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from transformers.models.auto import modeling_auto

from launch.supervisor.ranks import run_ranks
from testbed.helpers import ROOT
from trainer.config.compose import compose
from trainer.distributed.world import init_world
from trainer.training.setup.components import build_components
from trainer.training.setup.train_state import build_train_state
from trainer.utils.errors import InputError

AXES = ("tp", "pp", "ep", "cp")
CONTEXT = 12
SAMPLES = 4
TABLE = ROOT / "docs" / "models.md"
_MARKER = "<!-- The rest is generated. -->\n\n"
# Decoders with towers, as they are published. Their text models are causal architectures too.
MULTIMODAL = ("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "mistral3", "llava")
# Each config takes those that it has, under whichever name.
_SIZES = {
    64: "vocab_size vocab_size_per_layer_input unpadded_vocab_size max_position_embeddings",
    48: "intermediate_size ffn_dim ffn_hidden_size intermediate_size_mlp dense_intermediate_size",
    32: """hidden_size word_embed_proj_dim embedding_size shared_expert_intermediate_size
        out_hidden_size mamba_d_ssm lru_width output_proj_dims
        moe_shared_expert_intermediate_size""",
    16: """moe_intermediate_size shared_intermediate_size expert_ffn_hidden_size image_size
        q_lora_rank o_lora_rank expert_intermediate_size""",
    8: """head_dim global_head_dim swa_head_dim kv_lora_rank qk_rope_head_dim qk_nope_head_dim
        v_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim patch_size
        hidden_size_per_layer_input mamba_d_state ssm_state_size mamba_chunk_size chunk_size""",
    5: "sliding_window",
    4: """num_hidden_layers num_attention_heads num_heads num_experts num_local_experts depth
        n_routed_experts moe_num_experts rotary_dim linear_num_value_heads mamba_n_heads
        linear_num_heads mm_tokens_per_image swa_num_attention_heads index_n_heads
        decoder_attention_heads""",
    2: """num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts eos_token_id
        linear_num_key_heads swa_num_key_value_heads o_groups zero_expert_num""",
    1: "n_group topk_group first_k_dense_replace bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
    0.1: "initializer_range",
}
# Where the defaults are not what is published, or do not go with those sizes.
_CHANGES = {
    "gemma4_text": {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
    | {"moe_intermediate_size": 16, "num_experts": 4, "top_k_experts": 2},
    "gemma4": {"vision_config": {}},
    "dots1": {"n_shared_experts": 1},
    "kolibri1_1": {"head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "num_hidden_layers": 4},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"] * 2}
    | {"num_hidden_layers": 4, "index_head_dim": 8, "index_block_size": 4, "index_n_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2, "num_hidden_layers": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "num_hidden_layers": 4},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "zaya": {"num_experts_per_tok": 1},
}


def architectures():
    random = {"phimoe"}  # In training it draws its experts, so no two steps agree.
    return sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MULTIMODAL} - random)


def tiny_config(kind, **options):
    usual = transformers.AutoConfig.for_model(kind, **copy.deepcopy(_CHANGES.get(kind, {})))
    known = usual.to_dict()
    known |= {name: known.get(key) for name, key in usual.attribute_map.items()}
    known |= dict.fromkeys(inspect.signature(type(usual)).parameters.keys() - known.keys())
    sizes = {key: size for size, keys in _SIZES.items() for key in keys.split() if key in known}
    for key in ("sliding_window", "q_lora_rank"):  # Null turns these off.
        sizes |= {key: None} if key in sizes and known[key] is None else {}
    if "kv_lora_rank" in sizes:
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
    for key, value in known.items():
        if isinstance(value, list) and len(value) == known.get("num_hidden_layers"):
            kinds = list({repr(one): one for one in value}.values())[:4]
            sizes[key] = kinds[:1] * (4 - len(kinds)) + kinds
    for key in usual.sub_configs:
        if getattr(getattr(usual, key, None), "model_type", "") in transformers.CONFIG_MAPPING:
            sizes[key] = tiny_config(getattr(usual, key).model_type)
    changes = {key: value for key, value in _CHANGES.get(kind, {}).items() if value != {}}
    return transformers.AutoConfig.for_model(kind, **sizes | changes | options)


def auto_class(kind):
    return "AutoModelForImageTextToText" if kind in MULTIMODAL else "AutoModelForCausalLM"


def make(folder, kind, **options):
    """Saves a tiny model in which no weight is 0 or 1, and so every one matters."""
    torch.manual_seed(0)
    config = tiny_config(kind, **options)
    auto = getattr(transformers, auto_class(kind))
    with torch.device("meta"):
        assert auto.from_config(copy.deepcopy(config)).num_parameters() < 2e7, "it is not tiny"
    model = auto.from_config(config, dtype=torch.float32)
    for name, tensor in model.state_dict(keep_vars=True).items():
        noise = (0.05 * torch.randn(tensor.shape)).to(tensor.dtype)
        if isinstance(tensor, torch.nn.Parameter):
            tensor.data += noise
        elif "bias" in name:  # A router's, for the balance.
            tensor.data += noise * (tensor == 0)
    for module in model.modules():  # Some loaders zero this row.
        if isinstance(module, torch.nn.Embedding) and module.padding_idx is not None:
            module.weight.data[module.padding_idx] = 0
    model.save_pretrained(folder)
    return folder


def declared_axes(kind):
    """The axes for which `transformers` has a plan."""
    settings = tiny_config(kind).get_text_config()
    return [axis for axis in AXES if getattr(settings, f"base_model_{axis}_plan", None)]


def _their_step(folder, kind, stream):
    """The library's loss, and its weights before and after a step at a rate of 1."""
    model = getattr(transformers, auto_class(kind)).from_pretrained(folder, dtype=torch.float32)
    inputs, targets = (part.view(SAMPLES, -1) for part in (stream[:-1], stream[1:]))
    loss = F.cross_entropy(model(inputs, use_cache=False).logits.flatten(0, 1), targets.flatten())
    loss.backward()
    assert loss.isfinite()
    steps = {
        name: (p.detach(), torch.zeros_like(p) if p.grad is None else p.grad)
        for name, p in model.named_parameters()
    }
    return loss.item(), steps


def _our_step(folder, kind, axis, world, loss, steps):
    """Returns "yes" if the loss and this rank's part of each gradient are the library's."""
    model = f"model=hf model.context={CONTEXT} model.dropout=0 model.auto_class={auto_class(kind)}"
    data = "data=tokens data.vocab_size=60 data.val_fraction=0"
    train = f"train.global_batch={SAMPLES} train.clip=0 train.loss_chunk=8 train.device=cpu"
    layout = f"optimizer=sgd optimizer.momentum=0 strategy=fsdp strategy.{axis}=2 launch.nproc=2"
    paths = [f"model.path={folder}", f"data.path={folder.parent / 'tokens.npy'}"]
    config = compose([*f"{model} {data} {train} {layout}".split(), *paths])
    try:
        state = build_train_state(config, world, build_components(config, world))
    except InputError as error:
        return f"refused: {error}"
    batch = next(state.train_loader.batches(0, SAMPLES, SAMPLES))
    ours = state.strategy.step(batch, 1.0, logged=True).loss.item()
    wrong = [] if abs(ours - loss) < 2e-5 * loss else [f"the loss is {ours}, not {loss}"]
    for name, shards in state.strategy.weights().items():
        before, gradient = steps[name]
        for shard, after in shards.items():
            error = (before - gradient)[shard.slices()] - after
            if error.numel() and not error.abs().max() < 1e-6 + 1e-3 * gradient.abs().max():
                wrong.append(f"the gradient of {name} is off by {error.abs().max():.1e}")
    wrong = [one for some in world.all_gather_object(wrong) for one in some]
    return f"wrong: {wrong[0]}" if wrong else "yes"


def _on_ranks(folder, cases):
    """Appends a line for each case, so that a crash loses only its own."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    world = init_world("cpu", str(folder))
    stream = torch.from_numpy(np.load(folder / "tokens.npy"))
    theirs = {}
    for kind, axis in cases:
        if kind not in theirs:
            theirs = {kind: None}
            with contextlib.suppress(Exception):
                if not world.rank and not (folder / kind).exists():
                    make(folder / kind, kind)
            world.all_gather_object(None)
            with contextlib.suppress(Exception):
                theirs[kind] = _their_step(folder / kind, kind, stream)
        result = "no tiny config"
        if theirs[kind]:
            result = _our_step(folder / kind, kind, axis, world, *theirs[kind])
        if not world.rank:
            with (folder / "results.jsonl").open("a") as file:
                print(json.dumps(result), file=file)
        world.all_gather_object(None)


def run(folder, kinds, axes=AXES):
    """The outcome of each architecture under each axis, on two ranks that stay alive."""
    np.save(folder / "tokens.npy", np.random.default_rng(0).integers(3, 60, SAMPLES * CONTEXT + 1))
    cases = [(kind, axis) for kind in kinds for axis in axes]
    file = folder / "results.jsonl"
    file.write_text("")
    while left := cases[len(file.read_text().splitlines()) :]:
        if not isinstance(failure := run_ranks(2, _on_ranks, folder, left), list):
            with file.open("a") as stream:
                print(json.dumps(f"crashed: {failure.traceback or failure.reason}"), file=stream)
    return dict(zip(cases, map(json.loads, file.read_text().splitlines()), strict=True))


def rows(results):
    """The lines of the manual's table, by architecture. Anything but a refusal is a fault."""
    faults = {case: one for case, one in results.items() if one.startswith(("wrong", "crashed"))}
    assert not faults, "\n".join(f"{case}: {fault}" for case, fault in faults.items())
    lines = {}
    for kind in dict.fromkeys(kind for kind, _ in results):
        if results[kind, AXES[0]] != "no tiny config":
            plans = declared_axes(kind)
            cells = [
                "yes" if results[kind, axis] == "yes" else "**no**" if axis in plans else "no"
                for axis in AXES
            ]
            lines[kind] = f"| `{kind}` | {' | '.join(cells)} |"
    return lines


def documented():
    generated = TABLE.read_text().partition(_MARKER)[2]
    return {row[1]: row[0] for row in re.finditer(r"(?m)^\| `([\w-]+)` \|.*", generated)}


def summary(results):
    """For each axis, how many of the architectures with a plan for it train under it."""
    kinds = list(rows(results))
    lines = []
    for axis in AXES[:3]:
        planned = [kind for kind in kinds if axis in declared_axes(kind)]
        trained = sum(results[kind, axis] == "yes" for kind in planned)
        lines.append(f"- `{axis}`: {trained} of {len(planned)} ({trained / len(planned):.0%})")
    return "\n".join(lines)


def main():
    with tempfile.TemporaryDirectory() as folder:
        results = run(Path(folder), architectures())
    header = f"| Architecture | {' | '.join(f'`{axis}`' for axis in AXES)} |\n{'|---' * 5}|"
    table = "\n".join([summary(results), "", header, *rows(results).values(), ""])
    TABLE.write_text(TABLE.read_text().partition(_MARKER)[0] + _MARKER + table)


if __name__ == "__main__":
    sys.exit(main())
