"""Exports a LoRA run: its adapters alone for peft, or with the weights that checkpoints omit."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.checkpoint.compatibility import looking_for_base, require_base_files
from trainer.checkpoint.export import linked_base
from trainer.checkpoint.export.hf_files import Description
from trainer.checkpoint.export.weights import Factors
from trainer.checkpoint.format import BASE, MODEL
from trainer.checkpoint.reading import Checkpoint
from trainer.config.schema.model import HFModelConfig
from trainer.data import auto_classes, hub
from trainer.distributed.shards import sharded_tensors
from trainer.models import hf, initial
from trainer.models.hf.lora import add_adapters
from trainer.models.hf.weights import digest, plain_name
from trainer.models.spec import Base, ModelSpec, declare, spec_of
from trainer.utils import extras
from trainer.utils.errors import InputError
from trainer.utils.files import write_atomically

WEIGHTS = "adapter_model.safetensors"
_NAME = "default"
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


def factors(checkpoint: Checkpoint, description: Description) -> dict[str, Factors]:
    """The factors of each adapter's product, by the plain name of the weight that it changes."""
    found = {}
    for name, layer in _adapted_layers(_with_adapters(description), checkpoint).items():
        own = nn.ModuleDict({"lora_A": layer.lora_A, "lora_B": layer.lora_B}).requires_grad_(False)
        initial.allocate(own, torch.device("cpu"))
        checkpoint.read({f"{MODEL}{name}.{key}": value for key, value in own.state_dict().items()})
        weight = getattr(layer, "parameter_name", "weight")
        if getattr(layer.get_base_layer(), weight).ndim == 3:
            left, right, scale = layer.get_delta_factors(_NAME)
        else:
            left, right = layer.lora_B[_NAME].weight, layer.lora_A[_NAME].weight
            left, right = (right.T, left.T) if layer.fan_in_fan_out else (left, right)
            scale = layer.scaling[_NAME]
        found[f"{plain_name(name)}.{weight}"] = (left * scale, right)
    return found


def write_adapter(
    checkpoint: Checkpoint, config: HFModelConfig, path: Path, dtype: torch.dtype, whole: bool
) -> None:
    """Writes the trained weights under peft's names, and if `whole` the files around them."""
    safetensors = extras.require("safetensors.torch", "--adapter")
    with looking_for_base(checkpoint):
        hub.original("model.path", config.path, config.revision, hub.DESCRIPTIONS)
    # Dropout has no effect on inference, and is no reason to part from the base's own settings.
    description = Description(replace(config, dropout=None, dropout_keys=None), checkpoint.manifest)
    is_linked = whole and description.differs_from_source()
    if is_linked or not hub.is_name(config.path):  # Else the hub's commit vouches for it.
        _require_same_base(checkpoint, config)
    modules = _saved_whole(checkpoint, description)
    if modules.keys() - checkpoint.tensors.keys():  # The frozen weights of batch norms.
        checkpoint = with_base(checkpoint, config)
    tensors = {
        key: torch.empty(shape, dtype=dtype if stored.is_floating_point else stored)
        for key, (shape, stored) in checkpoint.tensors.items()
        if key in modules or (key.startswith(MODEL) and ".lora_" in key)
    }
    checkpoint.read(tensors)
    named = {
        "base_model.model." + key.removeprefix(MODEL).replace(f".{_NAME}.", "."): tensor
        for key, tensor in tensors.items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, safetensors.save(named, {"format": "pt"}))
    if whole:
        description.write_preprocessing(path.parent)
        base = str(linked_base.write(description, path.parent)) if is_linked else config.path
        _peft_settings(checkpoint, description, base, set(modules.values())).save_pretrained(
            path.parent
        )


def _require_same_base(checkpoint: Checkpoint, config: HFModelConfig) -> None:
    """Refuses a `model.path` that is not the model under the adapters."""
    require_base_files(checkpoint, config)
    holder = nn.Module()  # The model itself may take long to build, and only its digest counts.
    declare(holder, ModelSpec(base=Base(frozenset(), digest(config), config.path)))
    checkpoint.match_base(holder)


def _peft_settings(
    checkpoint: Checkpoint, description: Description, base: str, modules: set[str]
) -> Any:
    """The `LoraConfig` with which peft puts the adapters on the model in `base`."""
    model = _with_adapters(description)
    settings = model.peft_config[_NAME]
    layers = _adapted_layers(model, checkpoint)
    settings.target_modules = sorted(n for n in layers if not hasattr(layers[n], "parameter_name"))
    settings.target_parameters = sorted(settings.target_parameters or ()) or None
    settings.modules_to_save = sorted(modules) or None
    settings.inference_mode = True
    settings.task_type = _TASKS.get(description.builder)
    if not settings.task_type:
        names = {"base_model_class": type(model).__name__, "parent_library": "transformers"}
        settings.auto_mapping = names
    if hub.is_name(base):
        settings.revision = hub.pinned(base, description.config.revision)
    else:
        base = str(Path(base).expanduser().absolute())
    settings.base_model_name_or_path = base
    return settings


def _with_adapters(description: Description) -> Any:
    """The model as the run has built it, without values."""
    model = description.empty_model()
    with initial.empty_parameters():
        add_adapters(model, replace(description.config, pretrained=False), ModelSpec())
    return model


def _adapted_layers(model: nn.Module, checkpoint: Checkpoint) -> dict[str, Any]:
    """Those of peft's layers that the run had. A layer that was new there has trained whole."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if f"{MODEL}{name}.lora_A.{_NAME}.weight" in checkpoint.tensors
    }


def _saved_whole(checkpoint: Checkpoint, description: Description) -> dict[str, str]:
    """The keys of a trained head and of batch norms, each with the module that peft saves."""
    model = description.empty_model()
    # A checkpoint that holds the frozen weights too has no such head.
    stored = checkpoint.tensors if BASE in checkpoint.values else {}
    names = [name for name, _ in model.named_parameters() if MODEL + name in stored]
    for path, module in model.named_modules():
        if getattr(module, "track_running_stats", False):
            names += module.state_dict(prefix=f"{path}.")
    # peft wraps a classifier as a whole, and must not find its parts named too.
    return {
        MODEL + name: "classifier" if name.startswith("classifier.") else name.rpartition(".")[0]
        for name in names
    }


def require_separable(checkpoint: Checkpoint, config: HFModelConfig | None) -> None:
    """Refuses a run whose adapters, on the model in `model.path`, would not be the same model."""
    if not config or not config.lora_rank:
        raise InputError("--adapter needs a run with model.lora_rank")
    train = checkpoint.manifest.config["train"]
    own_base = not config.pretrained or train.get("init_from") or train.get("fork_from")
    if own_base and BASE not in checkpoint.values:
        raise InputError("--adapter would lose the frozen weights, which are this run's own")
