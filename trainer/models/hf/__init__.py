"""Hugging Face models of any Auto class, under their own parameter names."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.schema.model import HFModelConfig
from trainer.data import IGNORE, DataInfo, auto_classes, hub
from trainer.models import Penalised
from trainer.models.architectures import by_layer, depends_on_length, facts_of
from trainer.models.hf import experts, findings, fresh, lora, penalty, stored, weights
from trainer.models.hf import settings as hf_settings
from trainer.models.hf.tensor_plan import shipped_plan
from trainer.models.spec import ModelSpec, declare
from trainer.utils.errors import InputError


def build(config: HFModelConfig, info: DataInfo) -> nn.Module:
    """Builds a Hugging Face model, with any LoRA adapters, whose forward pass returns logits.

    Pretrained weights stay on the meta device if they can be read a few rows at a time.
    """
    with hub.transformers("model.path", config.path) as transformers:
        auto_class, settings = describe(config, info, transformers)
        auto = getattr(transformers, auto_classes.builder(config, transformers, settings))
        is_causal = auto_class == auto_classes.CAUSAL
        spec = ModelSpec(causal=is_causal, depends_on_length=depends_on_length(settings))
        if is_causal:
            spec.refusal = hf_settings.why_not_causal(config, settings, transformers)
            spec.refusal = hf_settings.untie_if_head_differs(config, settings, auto) or spec.refusal
        model = _model(config, settings, auto, spec)
    model.train()
    text = settings.get_text_config()
    model.config.use_cache = False
    text.use_cache = False
    if is_causal or auto_class in auto_classes.LABELLED:
        spec.shape = (getattr(text, "num_hidden_layers", 0), getattr(text, "hidden_size", 0))
    spec.head_size = max(by_layer(text, "head_dim"), default=None)
    vars(spec).update(facts_of(model))
    experts.adopt(model, spec)
    spec.plan = shipped_plan(model, spec)
    if is_causal:
        _adapt_causal(model, config, spec)
    else:
        _adapt_other(model, config, info)
        spec.obstacles |= dict.fromkeys(("pp", "cp"), "it is no causal language model")
    if config.lora_rank:
        lora.add_adapters(model, config, spec)
        experts.adapt_by_factors(model, spec)
    if config.quantize:
        lora.quantise_base(model, config, spec)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    spread = getattr(settings, "initializer_range", None) or 0.02
    spec.initial_values = functools.partial(_initial_values, shapes, spread)
    declare(model, spec)
    return model


def describe(config: HFModelConfig, info: DataInfo, transformers: Any) -> tuple[str, Any]:
    """The name of the model's Auto class, and its `transformers` config for this data."""
    settings = hf_settings.architecture(config, transformers)
    auto_class = auto_classes.resolve(config, transformers, settings)
    quantisation = stored.quantisation_of(settings)
    if quantisation and not stored.can_dequantise(quantisation):
        raise InputError(
            f"model.path={config.path} is quantised with {quantisation.get('quant_method')}, and "
            "only FP8 and MXFP4 are read; name the original, with model.quantize=nf4 for QLoRA"
        )
    if auto_class == auto_classes.CAUSAL or info.pad_token is not None:
        hf_settings.require_room(config, settings.get_text_config(), info)
    if auto_class.endswith("Classification"):
        hf_settings.set_classes(config, settings, info)
    return auto_class, settings


def _adapt_other(model: Any, config: HFModelConfig, info: DataInfo) -> None:
    """Lets any model but a causal one take padded samples, and return its logits."""
    text = model.config.get_text_config()
    if info.pad_token is not None:
        hf_settings.require_positions(config, model, info)
    if info.pad_token is not None and getattr(text, "pad_token_id", None) is None:
        text.pad_token_id = info.pad_token  # A decoder finds its last real token by that.
    model.register_forward_pre_hook(_add_decoder_inputs, with_kwargs=True)
    model.register_forward_hook(_logits_if_any)


def _adapt_causal(model: Any, config: HFModelConfig, spec: ModelSpec) -> None:
    """Lets a causal language model take flat sequences and be split, as far as it can."""
    spec.label_names = []  # Pitstop's cross-entropy is the same, and takes less memory.
    head = model.get_output_embeddings()
    spec.head = next((name for name, one in model.named_modules() if one is head), None)
    hf_settings.require_router_logits(config, model.config.get_text_config())
    if spec.has_penalty:
        penalty.ask_for_penalty(model)
    model.register_forward_hook(functools.partial(_logits, spec.has_penalty))
    findings.complete(model, config, spec)


def _model(config: HFModelConfig, settings: Any, auto: Any, spec: ModelSpec) -> Any:
    """Builds the model, and tells `spec` which weights its files have, or have yet to give."""
    is_causal = spec.causal
    if not config.pretrained:
        return fresh.build(auto, settings, spec)
    folder = weights.weights_folder(config)
    model = fresh.construct(auto, settings)
    # Only the head of a model for another task may be new.
    may_be_new = set() if is_causal else weights.head_names(model)
    if not is_causal and weights.ties_differ(folder, model):  # As `from_pretrained` does.
        head = model.get_output_embeddings()
        head.weight = nn.Parameter(torch.empty_like(head.weight))
    if weights.safetensors_in(folder):
        spec.stored_rows = reader = weights.PretrainedWeights(folder, model)
        spec.new_weights = reader.lacking
        _require_weights(config, set(spec.new_weights) - may_be_new)
        return model
    # Pickled files cannot be read by rows, so the library loads the model whole.
    model, report = auto.from_pretrained(
        folder,
        config=settings,
        output_loading_info=True,
        weights_only=True,
        # Or on a GPU, the first evaluation would download kernels and swap them in.
        use_kernels=False,
        ignore_mismatched_sizes=not is_causal,
        dtype=torch.float32,
        trust_remote_code=False,
    )
    lacking = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    _require_weights(config, lacking - may_be_new)
    spec.new_weights = sorted(lacking & dict(model.named_parameters()).keys())
    return model


def _require_weights(config: HFModelConfig, missing: set[str]) -> None:
    if missing:
        raise InputError(f"model.path={config.path} has no weights for {min(missing)}")


def _initial_values(
    shapes: dict[str, torch.Size],
    spread: float,
    name: str,
    block: Tensor,
    generator: torch.Generator,
) -> None:
    """Initialises adapters as peft does, and a new head as `transformers` does."""
    if ".lora_A." in name:
        bound = 1 / math.sqrt(shapes[name][1])
        block.uniform_(-bound, bound, generator=generator)
    elif ".lora_" in name or name.endswith("bias"):
        block.zero_()
    elif len(shapes[name]) == 1:
        block.fill_(1)
    else:
        block.normal_(0, spread, generator=generator)


def _add_decoder_inputs(model: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
    """A forward pre-hook that shifts a sequence-to-sequence model's labels into its inputs."""
    kwargs = dict(kwargs)
    if (labels := kwargs.pop("decoder_labels", None)) is None:
        return args, kwargs
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        shifted = model.prepare_decoder_input_ids_from_labels(labels=labels)
    else:
        shifted = labels.masked_fill(labels == IGNORE, model.config.pad_token_id).roll(1, 1)
        shifted[:, 0] = model.config.decoder_start_token_id
    return args, kwargs | {"decoder_input_ids": shifted}


def _logits_if_any(model: nn.Module, inputs: Any, outputs: Any) -> Any:
    """A forward hook that returns the logits, unless a task has asked the model for its loss."""
    has_loss = getattr(outputs, "loss", None) is not None
    return outputs if has_loss else getattr(outputs, "logits", outputs)


def _logits(has_penalty: bool, model: nn.Module, inputs: Any, outputs: Any) -> Any:
    """A forward hook that returns the logits, with the model's auxiliary terms as a penalty."""
    return Penalised(outputs.logits, outputs.loss) if has_penalty else outputs.logits
