"""The Auto classes of `transformers`. A model's class decides what samples are made for it."""

from typing import Any

from trainer.config.schema.model import HFModelConfig
from trainer.data import hub
from trainer.utils.errors import InputError, either, suggest

CAUSAL = "AutoModelForCausalLM"
SEQUENCES = "AutoModelForSequenceClassification"
TOKENS = "AutoModelForTokenClassification"
MASKED = "AutoModelForMaskedLM"
SEQ2SEQ = "AutoModelForSeq2SeqLM"
IMAGES = "AutoModelForImageClassification"
SPEECH = "AutoModelForSpeechSeq2Seq"
# Those whose samples are made of records, and those that end in a layer for the data's classes.
LABELLED = (SEQUENCES, TOKENS, MASKED, SEQ2SEQ)
CLASSIFIERS = (SEQUENCES, TOKENS, IMAGES)
# The classifiers that have a `problem_type`.
OF_WHOLE_SAMPLES = (SEQUENCES, IMAGES)
_BARE = "AutoModel"
_MULTIMODAL = ("AutoModelForImageTextToText", "AutoModelForMultimodalLM")
# One class may belong to several Auto classes. These win, in this order.
_PREFERRED = (CAUSAL, SEQ2SEQ, MASKED, *CLASSIFIERS, *_MULTIMODAL)


def stored_settings(config: HFModelConfig, transformers: Any, **changes: Any) -> Any:
    """Loads the model's `config.json`."""
    folder = hub.folder("model.path", config.path, config.revision, hub.DESCRIPTIONS)
    if not (folder / "config.json").is_file():
        raise InputError(f"model.path={config.path} has no config.json")
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, **changes)


def resolve(config: HFModelConfig, transformers: Any, settings: Any) -> str:
    """The name of the Auto class whose samples and loss the model takes.

    That is `CAUSAL` for every decoder that continues text, whatever else it can see or hear.
    """
    name = builder(config, transformers, settings)
    if name in (SEQ2SEQ, *_MULTIMODAL) and not settings.is_encoder_decoder:
        classes = _classes(transformers, name, settings)
        return CAUSAL if classes[0].main_input_name == "input_ids" else name
    return name


def builder(config: HFModelConfig, transformers: Any, settings: Any) -> str:
    """The name of the Auto class that builds the model: the user's, or that of its files."""
    known = sorted(
        one for one in vars(transformers.models.auto.modeling_auto) if one.startswith(_BARE)
    )
    if name := config.auto_class:
        if name not in known:
            raise InputError(f"model.auto_class={name} is not known; {suggest(name, known)}")
        if not _classes(transformers, name, settings):
            raise InputError(f"transformers has no {name} for a {settings.model_type} model")
        return name
    if config.options.get("is_decoder") and _classes(transformers, CAUSAL, settings):
        return CAUSAL
    names = (*_PREFERRED, *sorted(known, key="AutoModelForPreTraining".__eq__))
    saved = next((name for name in names if was_saved_as(transformers, name, settings)), None)
    if saved == _BARE:
        # A tied head needs no weights of its own, so such files hold a whole language model.
        has_head = getattr(settings, "tie_word_embeddings", False) or not config.pretrained
        return (has_head and _language_model(transformers, settings)) or _BARE
    if not saved and not any(hasattr(transformers, one) for one in settings.architectures or ()):
        saved = _language_model(transformers, settings)
    if not saved:
        fitting = [name for name in known if _classes(transformers, name, settings)]
        raise InputError(
            f"the config.json of model.path={config.path} names no class that an Auto class "
            f"builds; set model.auto_class to {either(fitting)}"
        )
    return saved


def was_saved_as(transformers: Any, name: str, settings: Any) -> bool:
    """Whether the model's files were written by the class that the Auto class `name` gives."""
    classes = _classes(transformers, name, settings)
    return any(one.__name__ in (settings.architectures or ()) for one in classes)


def _language_model(transformers: Any, settings: Any) -> str | None:
    """The Auto class that makes the whole architecture write text. An encoder has none."""
    is_decoder = getattr(settings, "is_decoder", False)
    if settings.is_encoder_decoder:
        names = [SEQ2SEQ, SPEECH, *_MULTIMODAL]
    elif _classes(transformers, MASKED, settings) and not is_decoder:
        names = []
    else:
        names = [*_MULTIMODAL, CAUSAL]
    return next((name for name in names if _classes(transformers, name, settings)), None)


def _classes(transformers: Any, name: str, settings: Any) -> list[Any]:
    """The classes that the Auto class `name` has for this architecture."""
    mapping = getattr(transformers, name)._model_mapping
    if type(settings) not in mapping:
        return []
    found = mapping[type(settings)]
    return list(found) if isinstance(found, tuple | list) else [found]
