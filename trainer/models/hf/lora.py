"""Adds peft's LoRA adapters to a Hugging Face model."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from trainer.config.schema.model import HFModelConfig
from trainer.models import nf4
from trainer.models.hf import weights
from trainer.models.spec import Base, ModelSpec
from trainer.models.splits import parameter_uses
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
    lora = peft.LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_scale * config.lora_rank,
        lora_dropout=config.lora_dropout,
        target_modules=config.lora_targets or "all-linear",
    )
    try:
        of_experts = [] if config.lora_experts is False else _target_experts(model, config, lora)
        lora.target_modules = _linear_targets(model, config, spec, list(linear), of_experts)
        lora.fan_in_fan_out = any(linear[name] for name in lora.target_modules)
        peft.inject_adapter_in_model(lora, model)
    except ValueError as error:
        reason = f"peft refuses these layers; set model.lora_targets: {brief(error)}"
        raise InputError(spec.refusal or reason) from None
    for name in head:
        model.get_parameter(name).requires_grad_()
    if config.pretrained:
        frozen = frozenset(name for name, p in model.named_parameters() if not p.requires_grad)
        spec.base = Base(frozen, weights.digest(config), config.path)


def quantise_base(model: Any, config: HFModelConfig, spec: ModelSpec) -> None:
    """Rounds the frozen linear layers and experts to NF4. The head stays, as in `transformers`."""
    if not (spec.base and spec.stored_rows):
        raise InputError(f"model.quantize needs pretrained safetensors files in {config.path}")
    uses = parameter_uses(model)
    names = set()
    for path, module in model.named_modules():
        if type(module) is nn.Linear and module is not model.get_output_embeddings():
            names |= set() if weights.plain_name(path) in spec.uncalled else {f"{path}.weight"}
        elif path in spec.experts:
            names |= {f"{path}.{name}" for name in stacked_weights(module)}
    frozen = {name: model.get_parameter(name) for name in names & spec.base.names}
    spec.quantised = frozenset(
        name for name, p in frozen.items() if not p.shape[-1] % nf4.BLOCK and uses[p] == 1
    )
    if not spec.quantised:
        raise InputError(f"model.quantize needs rows that are multiples of {nf4.BLOCK} long")
    spec.stored_rows = nf4.rounding(spec.stored_rows, spec.quantised)


def stacked_weights(module: nn.Module) -> list[str]:
    """The names of the module's own parameters that hold one matrix for each expert."""
    experts = getattr(module, "num_experts", None)
    own = module.named_parameters(recurse=False)
    return [name for name, weight in own if weight.ndim == 3 and len(weight) == experts]


def _target_experts(model: Any, config: HFModelConfig, lora: Any) -> list[str]:
    """Adds a mixture's stacked weights to `lora`, and returns the names that stand for them."""
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    stacks = [
        f"{path}.{name}" for path, one in model.named_modules() for name in stacked_weights(one)
    ]
    if not stacks:
        return []
    # Where peft knows the layers that were fused, it takes their names, adds their ranks up, and
    # under "all-linear" adapts the router too.
    convert_peft_config_for_transformers(lora, model, None)
    fused = [name for name in config.lora_targets if name not in lora.target_modules]
    wanted = [*(lora.target_parameters or ()), *config.lora_targets]
    routers = _matching([name for name, _ in model.named_parameters()], lora.target_parameters)
    chosen = _matching(stacks, wanted) if config.lora_targets else stacks
    lora.target_parameters = sorted({*routers, *chosen})
    if lora.target_parameters and config.lora_dropout:
        raise InputError(
            "peft has no dropout for adapters on stacked experts; "
            "set model.lora_dropout=0, or model.lora_experts=false"
        )
    return [*stacks, *fused]


def _linear_targets(
    model: Any, config: HFModelConfig, spec: ModelSpec, linear: list[str], of_experts: list[str]
) -> set[str]:
    """The linear layers that get adapters. It refuses a target that names nothing."""
    # Mamba's kernels read the weights of these directly, so an adapter would never run.
    unreached = {n for n in _matching(linear, ["out_proj", "dt_proj"]) if _is_mamba(model, n)}
    for wanted in config.lora_targets:
        if not (found := _matching([*linear, *of_experts], [wanted])):
            hint = suggest(wanted, {name.rpartition(".")[2] for name in (*linear, *of_experts)})
            raise InputError(f"model.lora_targets: there is no linear layer {wanted}; {hint}")
        if unreached.intersection(found):
            spec.refusal = f"model.lora_targets: Mamba's {wanted} cannot take an adapter"
    if config.lora_targets:
        return set(_matching(linear, config.lora_targets))
    return set(linear) - unreached


def _matching(names: list[str], endings: Iterable[str] | None) -> list[str]:
    dotted = tuple(f".{ending}" for ending in endings or ())
    return [name for name in names if f".{name}".endswith(dotted)]


def _is_mamba(model: nn.Module, layer: str) -> bool:
    owner = model.get_submodule(layer.rpartition(".")[0])
    return "mamba" in type(owner).__name__.lower()
