"""Builds and checks a Hugging Face model's config, from its `config.json` and the user's keys."""

import functools
import re
from typing import Any

from torch import Tensor

from trainer.config.schema.model import HFModelConfig
from trainer.data import DataInfo, auto_classes, hub
from trainer.models.hf.fresh import construct
from trainer.models.hf.weights import ties_differ
from trainer.utils.errors import InputError, suggest

_BALANCE_KEYS = ("router_aux_loss_coef", "aux_loss_coef")
# `transformers` declares a dropout only by its name. LayerDrop and stochastic depth have other
# names, and the three that are excluded here drop whole tokens, branches and codebooks.
_DROPOUT_KEYS = (
    r"(?!.*(token|path|\bquantizer)_dropout).*(dropout(_p|_prob|_rate)?|pdrop|drop_rate)"
)
_SINGLE_LABEL = "single_label_classification"
_MULTI_LABEL = "multi_label_classification"
# What torch's losses make of a classifier's outputs, as a `problem_type`.
PROBLEM_TYPES = {
    **dict.fromkeys(("MSELoss", "L1Loss", "SmoothL1Loss", "HuberLoss"), "regression"),
    **dict.fromkeys(("BCEWithLogitsLoss", "MultiLabelSoftMarginLoss"), _MULTI_LABEL),
    "CrossEntropyLoss": _SINGLE_LABEL,
}


def architecture(config: HFModelConfig, transformers: Any) -> Any:
    """Loads the model's `config.json`, with the user's changes."""
    load = functools.partial(auto_classes.stored_settings, config, transformers)
    known = {"tie_word_embeddings": None} | load().to_dict()
    for key in config.options:
        if key not in known:
            hint = suggest(key, known, "model.options.")
            raise InputError(f"unknown key model.options.{key}; {hint}")
    if config.dropout_keys and config.dropout is None:
        raise InputError("model.dropout_keys has no effect without model.dropout")
    dropouts = {} if config.dropout is None else _dropouts(config, known)
    if config.dropout and not dropouts and not config.dropout_keys:
        raise InputError(f"model.dropout has no effect: model.path={config.path} has no dropout")
    changes = _merged(dropouts, config.options)
    return load(**{key: _merged(known[key], value) for key, value in changes.items()})


def _dropouts(config: HFModelConfig, values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The changes that `model.dropout` makes to `values`, and to the configs nested in them."""
    changes: dict[str, Any] = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict) and (nested := _dropouts(config, value, f"{name}.")):
            changes[key] = nested
        elif _is_number(value) and re.fullmatch(config.dropout_keys or _DROPOUT_KEYS, name):
            changes[key] = value if value == config.dropout else config.dropout
    return changes


def _merged(known: Any, given: Any) -> Any:
    """Merges an option into its old value.

    A change to one of `rope_parameters`, say, leaves the others as they are.
    """
    if type(known) is float and type(given) is int:  # The library is strict about that.
        return float(given)
    if not (isinstance(known, dict) and isinstance(given, dict)):
        return given
    return known | {key: _merged(known.get(key), value) for key, value in given.items()}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def require_room(config: HFModelConfig, settings: Any, info: DataInfo) -> None:
    """Refuses a text model that has too few positions or tokens for the data."""
    max_positions = getattr(settings, "max_position_embeddings", None)
    if max_positions and 0 < max_positions < (info.shape[0] if info.shape else config.context):
        raise InputError(
            f"model.context={config.context} exceeds this model's {max_positions} positions"
        )
    if (info.vocab_size or 0) > settings.vocab_size:
        raise InputError(
            f"the data has {info.vocab_size} different tokens, and model.path={config.path} only "
            f"{settings.vocab_size}; use the model's own tokenizer"
        )


def require_positions(config: HFModelConfig, model: Any, info: DataInfo) -> None:
    """Refuses too long a context for a model that, like RoBERTa, counts from its padding token."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if table is not None and info.shape and getattr(table, "padding_idx", None) is not None:
        positions = table.num_embeddings - table.padding_idx - 1
        if info.shape[0] > positions:
            raise InputError(
                f"model.context={config.context} exceeds this model's {positions} positions"
            )


def set_classes(config: HFModelConfig, settings: Any, info: DataInfo) -> None:
    """Gives a classifier the data's classes, unless `model.options.id2label` has named them."""
    if "id2label" in config.options:
        names = list(config.options["id2label"].items())
        labels = [name for _, name in sorted(names, key=lambda item: int(item[0]))]
        if len(labels) < (info.classes or 0):
            raise InputError(
                f"model.options.id2label has {len(labels)} classes, and the data {info.classes}"
            )
    elif info.labels or info.classes not in (None, settings.num_labels):
        labels = info.labels or [f"LABEL_{number}" for number in range(info.classes or 0)]
    else:
        return
    if settings.id2label != dict(enumerate(labels)):  # That of the files was for other classes.
        settings.problem_type = config.options.get("problem_type")
    vars(settings).pop("label_names", None)  # timm's, which would win when it is saved.
    settings.id2label = dict(enumerate(labels))
    settings.label2id = {name: number for number, name in enumerate(labels)}


def problem_type(settings: Any, loss: str | None, targets: Any) -> str | None:
    """What a classifier's outputs mean. `loss` is the name of the user's loss, if there is one.

    Where neither that nor the model says, the targets do, much as in `transformers`.
    """
    declared = PROBLEM_TYPES.get(loss) if loss else getattr(settings, "problem_type", None)
    if declared or not isinstance(targets, Tensor):
        return declared
    if not targets.is_floating_point() and targets.numel() == len(targets):
        return _SINGLE_LABEL
    are_scores = targets.numel() == len(targets) or (
        loss and not targets.clamp(0, 1).equal(targets)
    )
    return "regression" if are_scores else _MULTI_LABEL


def why_not_causal(config: HFModelConfig, settings: Any, transformers: Any) -> str | None:
    """Why the model cannot train as a causal one, if its config says so.

    `AutoModelForCausalLM` also builds encoders, whose positions see their own answers.
    """
    text = settings.get_text_config()
    masked = transformers.models.auto.modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    # An encoder and decoder in one gives its decoder alone.
    encoder = settings.model_type in masked and not settings.is_encoder_decoder
    remedies = {
        "is_decoder=true": encoder and getattr(text, "is_decoder", None) is False,
        "is_causal=true": getattr(text, "is_causal", None) is False,
        "use_bidirectional_attention=false": getattr(text, "use_bidirectional_attention", None)
        in (True, "all"),
    }
    if remedy := next((remedy for remedy, needed in remedies.items() if needed), None):
        return (
            f"model.path={config.path} is not causal: a position sees the tokens after it, and so "
            f"its own answer. Use a decoder, make it one with model.options.{remedy}, "
            "or train it for something else with model.auto_class"
        )
    return None


def untie_if_head_differs(config: HFModelConfig, settings: Any, auto: Any) -> str | None:
    """Unties the head if the config says tied and the files hold two different matrices.

    `from_pretrained` does the same. If the user has tied it, this returns why that is wrong.
    """
    if not config.pretrained or not getattr(settings, "tie_word_embeddings", False):
        return None
    model = construct(auto, settings)
    folder = hub.folder("model.path", config.path, config.revision, hub.WEIGHTS)
    if ties_differ(folder, model):
        if config.options.get("tie_word_embeddings"):
            return (
                f"model.options.tie_word_embeddings=true would lose the head of {config.path}, "
                "which differs from its embedding"
            )
        untie(settings)
    return None


def untie(settings: Any) -> None:
    """Changes a `transformers` config so that the head does not share the embedding's weights."""
    settings.tie_word_embeddings = False
    settings.get_text_config().tie_word_embeddings = False


def require_router_logits(config: HFModelConfig, settings: Any) -> None:
    """Refuses a coefficient for a balance loss that `transformers` would not compute."""
    name = next((name for name in _BALANCE_KEYS if config.options.get(name)), None)
    if name and not getattr(settings, "output_router_logits", False):
        raise InputError(
            f"model.options.{name} has no effect without model.options.output_router_logits=true"
        )
