"""Exports a LoRA run: its adapters alone for peft, or with the weights that checkpoints omit."""

import copy
from pathlib import Path
from typing import Any

import torch

from trainer.checkpoint.compatibility import require_base_files
from trainer.checkpoint.export import hf_files
from trainer.checkpoint.format import BASE, MODEL
from trainer.checkpoint.reading import Checkpoint
from trainer.config.schema.model import HFModelConfig
from trainer.data import auto_classes, hub
from trainer.distributed.shards import sharded_tensors
from trainer.models import hf, initial
from trainer.models.spec import spec_of
from trainer.utils import extras
from trainer.utils.errors import InputError
from trainer.utils.files import write_atomically

WEIGHTS = "adapter_model.safetensors"
_TASKS = {
    auto_classes.CAUSAL: "CAUSAL_LM",
    auto_classes.SEQUENCES: "SEQ_CLS",
    auto_classes.TOKENS: "TOKEN_CLS",
    auto_classes.SEQ2SEQ: "SEQ_2_SEQ_LM",
}


def with_base(checkpoint: Checkpoint, config: HFModelConfig) -> Checkpoint:
    """A view of the checkpoint that also has the frozen weights, if it only names them."""
    if BASE not in checkpoint.values:
        return checkpoint
    require_base_files(checkpoint, config)
    model = hf.build(config, checkpoint.manifest.data)
    checkpoint.check_fits(model)
    frozen = {MODEL + name: model.get_parameter(name) for name in spec_of(model).base_names}

    def read(into: dict[str, Any]) -> None:
        checkpoint.read({key: value for key, value in into.items() if key not in frozen})
        for key, shards in sharded_tensors(into).items():
            if key in frozen:
                whole = None if frozen[key].is_meta else frozen[key].detach()
                initial.fill(model, 0, key.removeprefix(MODEL), shards, whole)

    view: Any = copy.copy(checkpoint)
    view.tensors = checkpoint.tensors | {key: (p.shape, p.dtype) for key, p in frozen.items()}
    view.read = read
    return view


def write_adapter(
    checkpoint: Checkpoint, config: HFModelConfig, path: Path, dtype: torch.dtype
) -> int:
    """Writes the trained weights under peft's names, and returns their number."""
    safetensors = extras.require("safetensors.torch", "--adapter")
    tensors = {
        key: torch.empty(checkpoint.tensors[key][0], dtype=dtype)
        for key in (*_adapter_keys(checkpoint), *_head(checkpoint, config))
    }
    checkpoint.read(tensors)
    named = {
        "base_model.model." + key.removeprefix(MODEL).replace(".default.", "."): tensor
        for key, tensor in tensors.items()
    }
    write_atomically(path, safetensors.save(named, {"format": "pt"}))
    return len(named)


def write_settings(
    checkpoint: Checkpoint, config: HFModelConfig, commits: dict[str, str], folder: Path
) -> None:
    """Writes peft's description of the adapters, and the tokenizer."""
    peft = extras.require("peft", "--adapter")
    manifest = checkpoint.manifest
    layers = {key.removeprefix(MODEL).partition(".lora_")[0] for key in _adapter_keys(checkpoint)}
    heads = set(_head(checkpoint, config).values())
    with hub.transformers("model.path", config.path) as transformers:
        auto_class, _ = hf.describe(config, manifest.data, transformers)
    adapters = hf_files.adapters(config, manifest)
    local = Path(config.path).expanduser()
    peft.LoraConfig(
        base_model_name_or_path=str(local.absolute()) if local.exists() else config.path,
        revision=next(iter(commits.values()), config.revision),
        task_type=_TASKS.get(auto_class),
        r=config.lora_rank,
        lora_alpha=config.lora_scale * config.lora_rank,
        lora_dropout=config.lora_dropout,
        target_modules=sorted(layers),
        modules_to_save=sorted(heads) or None,
        fan_in_fan_out=bool(adapters and adapters.transposed & layers),
        inference_mode=True,
    ).save_pretrained(folder)
    hf_files.save_tokenizer(manifest, folder)


def _adapter_keys(checkpoint: Checkpoint) -> list[str]:
    return [key for key in checkpoint.tensors if key.startswith(MODEL) and ".lora_" in key]


def _head(checkpoint: Checkpoint, config: HFModelConfig) -> dict[str, str]:
    """The keys of the weights that train whole, each with the module that peft saves for it."""
    if BASE not in checkpoint.values:  # It holds the frozen weights too, and has no such head.
        return {}
    model = hf_files.empty_model(config, checkpoint.manifest)
    head = {}
    for name, _ in model.named_parameters():
        outermost = name.partition(".")[0]
        if MODEL + name in checkpoint.tensors:
            # peft wraps a classifier as a whole, and must not find its parts named too.
            head[MODEL + name] = outermost if outermost == "classifier" else name.rpartition(".")[0]
    return head


def require_separable(checkpoint: Checkpoint, config: HFModelConfig | None) -> None:
    """Refuses a run whose adapters, on the model in `model.path`, would not be the same model."""
    if not config or not config.lora_rank:
        raise InputError("--adapter needs a run with model.lora_rank")
    train = checkpoint.manifest.config["train"]
    own_base = not config.pretrained or train.get("init_from") or train.get("fork_from")
    if own_base and BASE not in checkpoint.values:
        raise InputError("--adapter would lose the frozen weights, which are this run's own")
    if any(key.endswith(".running_mean") for key in checkpoint.tensors):
        raise InputError("--adapter would lose what the model's batch norms have learnt")
