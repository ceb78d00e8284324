"""Adds peft's LoRA adapters to a Hugging Face model."""

from typing import Any

from torch import nn

from trainer.config.schema.model import HFModelConfig
from trainer.models.hf import weights
from trainer.models.spec import Base, ModelSpec
from trainer.utils import extras
from trainer.utils.errors import InputError, brief, suggest


def add_adapters(model: Any, config: HFModelConfig, spec: ModelSpec) -> None:
    """Freezes `model`, but for a new or a classifier's head, and adds adapters to its layers."""
    peft = extras.require("peft", "model.lora_rank")
    output = model.get_output_embeddings()
    head = set(spec.new_weights) | (weights.head_names(model) if output is None else set())
    # For each linear layer, whether it is a `Conv1D`, whose weight is transposed.
    linear = {
        name: type(module).__name__ == "Conv1D"
        for name, module in model.named_modules()
        if module is not output
        and f"{name}.weight" not in head
        and (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
    }
    # Mamba's kernels read the weights of these directly, so an adapter would never run.
    unreached = [n for n in linear if _is_mamba(model, n) and n.endswith((".out_proj", ".dt_proj"))]
    targets = [] if config.lora_targets else [name for name in linear if name not in unreached]
    for wanted in config.lora_targets:
        if not (found := [name for name in linear if f".{name}".endswith(f".{wanted}")]):
            hint = suggest(wanted, {name.rpartition(".")[2] for name in linear})
            raise InputError(f"model.lora_targets: there is no linear layer {wanted}; {hint}")
        if set(found) & set(unreached):
            spec.refusal = f"model.lora_targets: Mamba's {wanted} cannot take an adapter"
        targets += found
    lora = peft.LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_scale * config.lora_rank,
        lora_dropout=config.lora_dropout,
        target_modules=targets,
        fan_in_fan_out=any(linear[name] for name in targets),
    )
    try:
        peft.inject_adapter_in_model(lora, model)
    except ValueError as error:
        reason = f"peft refuses these layers; set model.lora_targets: {brief(error)}"
        raise InputError(spec.refusal or reason) from None
    for name in head:
        model.get_parameter(name).requires_grad_()
    if config.pretrained:
        frozen = frozenset(name for name, p in model.named_parameters() if not p.requires_grad)
        spec.base = Base(frozen, weights.digest(config), config.path)


def _is_mamba(model: nn.Module, layer: str) -> bool:
    owner = model.get_submodule(layer.rpartition(".")[0])
    return "mamba" in type(owner).__name__.lower()
