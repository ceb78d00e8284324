"""The Auto classes of `transformers`. A model's class decides what samples are made for it."""

from typing import Any

from trainer.config.schema.model import HFModelConfig
from trainer.data import hub
from trainer.utils.errors import InputError, suggest

CAUSAL = "AutoModelForCausalLM"
SEQUENCES = "AutoModelForSequenceClassification"
TOKENS = "AutoModelForTokenClassification"
MASKED = "AutoModelForMaskedLM"
SEQ2SEQ = "AutoModelForSeq2SeqLM"
IMAGES = "AutoModelForImageClassification"
# Those whose samples are made of records, and those that end in a layer for the data's classes.
LABELLED = (SEQUENCES, TOKENS, MASKED, SEQ2SEQ)
CLASSIFIERS = (SEQUENCES, TOKENS, IMAGES)


def stored_settings(config: HFModelConfig, transformers: Any, **changes: Any) -> Any:
    """Loads the model's `config.json`."""
    folder = hub.folder("model.path", config.path, config.revision, hub.DESCRIPTIONS)
    if not (folder / "config.json").is_file():
        raise InputError(f"model.path={config.path} has no config.json")
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, **changes)


def resolve(config: HFModelConfig, transformers: Any, settings: Any) -> str:
    """The name of the Auto class that builds the model."""
    if name := config.auto_class:
        known = [one for one in dir(transformers) if one.startswith("AutoModel")]
        if name not in known:
            raise InputError(f"model.auto_class={name} is not known; {suggest(name, known)}")
        if not _has(transformers, name, settings):
            raise InputError(f"transformers has no {name} for a {settings.model_type} model")
        return name
    can_be_causal = _has(transformers, CAUSAL, settings)
    is_decoder = config.options.get("is_decoder", getattr(settings, "is_decoder", False))
    is_encoder = _has(transformers, MASKED, settings) and not settings.is_encoder_decoder
    if can_be_causal and (is_decoder or not is_encoder):
        return CAUSAL
    for name in (CAUSAL, SEQ2SEQ, MASKED, *CLASSIFIERS):
        if was_saved_as(transformers, name, settings):
            return name
    if can_be_causal:
        return CAUSAL
    raise InputError(
        f"model.path={config.path} is no causal language model; say what to train in "
        f"model.auto_class, such as {SEQUENCES}"
    )


def was_saved_as(transformers: Any, name: str, settings: Any) -> bool:
    """Whether the model's files were written by the class that the Auto class `name` gives."""
    if not _has(transformers, name, settings):
        return False
    found = getattr(transformers, name)._model_mapping[type(settings)]
    classes = found if isinstance(found, tuple | list) else [found]
    return any(one.__name__ in (settings.architectures or ()) for one in classes)


def _has(transformers: Any, name: str, settings: Any) -> bool:
    return type(settings) in getattr(transformers, name)._model_mapping
