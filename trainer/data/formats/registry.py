"""Loads whichever data a config names."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from trainer.config.schema import Config
from trainer.config.schema.custom import Custom
from trainer.config.schema.data import (
    DataConfig,
    MixtureConfig,
    PixelsConfig,
    RecordsConfig,
    SequenceConfig,
)
from trainer.config.schema.model import HFModelConfig
from trainer.config.targets import instantiate, locate, parameters
from trainer.config.tree import mixture_sources, section_from
from trainer.data import Data, HeadFacts, History, LoadContext, auto_classes, classes, datasets, hub
from trainer.data.formats import hf, mixture
from trainer.data.text import labelled
from trainer.utils.errors import InputError
from trainer.utils.seeds import derive_seed, seed_all

# The keys for a `datasets` object that a `_target_` makes, unless that takes them itself.
_FOR_OBJECTS = (
    *("val_from", "split_names", "ignore_class_names", "media_root", "processor"),
    *("lanes", "shuffle_kib", "skip_broken"),
)
# Those of torch's losses whose targets are no classes.
_SCORING_LOSSES = [
    f"torch.nn.{name}Loss" for name in ("MSE", "L1", "SmoothL1", "Huber", "BCEWithLogits")
]


def load(
    config: Config,
    given: Any = None,
    beat: Callable[[], None] = lambda: None,
    history: History | None = None,
) -> Data:
    """Loads the data that `config` names, or else the object `given` through the Python API."""
    seed_all(derive_seed(config.train.seed, "data"))
    notes: list[str] = []
    load_context = LoadContext(
        config.context or 0, beat=beat, history=history or History(), note=notes.append
    )
    data = _load_all(config, given, load_context)
    data.notes += notes
    data.versions = load_context.versions
    return data


def _load_all(config: Config, given: Any, load_context: LoadContext) -> Data:
    model = config.model
    load_context = replace(load_context, vocab_size=getattr(model, "vocab_size", None))
    if isinstance(model, HFModelConfig):
        head = head_facts(model, load_context.history)
        if head and not head.takes_scores and isinstance(config.task, Custom):
            head = replace(head, takes_scores=config.task.target in _SCORING_LOSSES or None)
        load_context = replace(
            load_context, tokenizer=model.path, revision=model.revision, head=head
        )
        if given is None:
            _require_a_fit(config.data, head)
    if given is not None:
        return _of_objects(given, getattr(config.data, "arguments", {}), load_context)
    if not isinstance(config.data, MixtureConfig):
        return _load(config.data, load_context)
    sources = mixture_sources(config.data)
    loaded = {label: _load(source, load_context) for label, (source, _) in sources.items()}
    named = [data.info.labels for data in loaded.values() if data.info.labels]
    if any(labels != named[0] for labels in named):  # All have to number their classes alike.
        known = History(classes.resolve(load_context.known_classes, named).labels, True)
        head = load_context.head and replace(load_context.head, labels=known.labels or [])
        load_context = replace(load_context, history=known, head=head, note=lambda line: None)
        loaded = {label: _load(source, load_context) for label, (source, _) in sources.items()}
    return mixture.mix(loaded, [weight for _, weight in sources.values()])


def head_facts(model: HFModelConfig, history: History) -> HeadFacts | None:
    """What the data has to know of the model, or None for a causal language model."""
    with hub.transformers("model.path", model.path) as transformers:
        settings = auto_classes.stored_settings(model, transformers)
        name = auto_classes.resolve(model, transformers, settings)
        if name == auto_classes.CAUSAL:
            return None
        trained = auto_classes.was_saved_as(transformers, name, settings)
    values = settings.get_text_config().to_dict() | model.options
    chosen = _class_names(model.options)
    own = _class_names(vars(settings)) if trained else []
    labels = history.labels or chosen or own
    is_regression = values.get("problem_type") == "regression" and not history.labels
    side = values.get("image_size")
    return HeadFacts(
        name,
        bool(model.auto_class),
        labels,
        values.get("pad_token_id"),
        values.get("vocab_size"),
        (values.get("type_vocab_size") or 0) > 1,
        history.labels_are_fixed or bool(chosen),
        is_regression or len(labels) == 1,
        side if isinstance(side, int) else None,
        "image_size" in model.options,
        values.get("num_channels") or 3,
        "pretrained_cfg" in values,
        values.get("decoder_start_token_id"),
        values.get("max_target_positions"),
    )


def _class_names(settings: dict[str, Any]) -> list[str]:
    """The classes in a `transformers` config. Some name them in `label2id` alone."""
    by_number = {
        int(number): str(name) for number, name in (settings.get("id2label") or {}).items()
    }
    inverse = {int(number): str(name) for name, number in (settings.get("label2id") or {}).items()}
    unnamed = all(name == f"LABEL_{number}" for number, name in by_number.items())
    if unnamed and len(inverse) >= len(by_number):
        by_number = inverse
    return [by_number[number] for number in sorted(by_number)]


def _require_a_fit(data: DataConfig, head: HeadFacts | None) -> None:
    """Refuses a built-in format from which no samples can be made for a Hugging Face model."""
    name = head.auto_class if head else auto_classes.CAUSAL
    if isinstance(data, MixtureConfig) and name not in auto_classes.LABELLED:
        for source, _ in mixture_sources(data).values():
            _require_a_fit(source, head)
        return
    formats: dict[str, Any] = dict.fromkeys(auto_classes.LABELLED, RecordsConfig) | {
        auto_classes.CAUSAL: SequenceConfig,
        auto_classes.MASKED: SequenceConfig,
        auto_classes.SPEECH: RecordsConfig,
        auto_classes.IMAGES: PixelsConfig,
    }
    if not isinstance(data, Custom) and not isinstance(data, formats.get(name, ())):
        hints: dict[Any, str] = {
            RecordsConfig: "records, from data=jsonl, csv, parquet or hf",
            SequenceConfig: "text or tokens",
            PixelsConfig: "data=images, webdataset or torchvision",
        }
        raise InputError(
            f"the model cannot read this data: {name} takes "
            f"{hints.get(formats.get(name), 'a data set of your own')}, and not data={data.name}; "
            "or set model.auto_class"
        )


def _require_single_documents(data: DataConfig, head: HeadFacts) -> None:
    """Refuses the keys that only a causal language model's samples have a use for."""
    is_records = isinstance(data, RecordsConfig)
    given = {
        "mask_documents": getattr(data, "mask_documents", False),
        "packing": is_records and vars(data)["packing"] not in ("auto", "none"),
        "records": is_records and vars(data)["records"] != "auto",
    }
    if key := next((key for key, is_set in given.items() if is_set), None):
        raise InputError(f"data.{key} is for causal language models, not for {head.auto_class}")


def is_users_code(config: DataConfig) -> bool:
    """Whether the data, or any source of a mixture, comes from a user's `_target_`."""
    if isinstance(config, MixtureConfig):
        return any(isinstance(source, Custom) for source, _ in mixture_sources(config).values())
    return isinstance(config, Custom)


def _load(config: DataConfig, load_context: LoadContext) -> Data:
    if isinstance(config, Custom):
        own = {key: value for key, value in config.arguments.items() if key in _FOR_OBJECTS}
        taken = own.keys() & parameters(locate("data", config.target)) if own else ()
        settings = {key: value for key, value in own.items() if key not in taken}
        arguments = {k: v for k, v in config.arguments.items() if k not in settings}
        made = instantiate("data", replace(config, arguments=arguments))
        return _of_objects(made, settings, load_context)
    if load_context.head:
        _require_single_documents(config, load_context.head)
    data = importlib.import_module(f"trainer.data.formats.{config.name}").load(config, load_context)
    return (
        labelled.for_masked_model(data, load_context)
        if load_context.head and data.is_text
        else data
    )


def _of_objects(splits: Any, settings: dict[str, Any], load_context: LoadContext) -> Data:
    head = load_context.head
    # Without audio, the rows are features and labels that a script has made itself.
    is_speech = head and head.auto_class == auto_classes.SPEECH and hf.has_audio(splits)
    takes_records = not head or head.auto_class in auto_classes.LABELLED or is_speech
    is_streamed = not head and hf.streams_records(splits)
    if not (is_streamed or (takes_records and hf.holds_records(splits))):
        return datasets.adapt(splits)
    config = section_from("data", {"name": "hf", "path": "<object>"} | settings)
    if head:
        _require_single_documents(config, head)
    return hf.from_objects(
        config, replace(load_context, context=config.context or load_context.context), splits
    )
