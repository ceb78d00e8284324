"""The keys of the section `model` that keep an earlier release's model as it was."""

import re
from collections.abc import Iterable
from typing import Any

_CAUSAL = {"auto_class": "AutoModelForCausalLM"}
# Up to format 4, `model.dropout` also set LayerDrop, and reached no nested config.
_DROPOUT_KEYS = r"[^.]*drop(out)?(_prob|_rate)?"
_OF_A_DECODER = re.compile(r"lm_head\.weight|model\.(decoder\.)?layers\.\d+\.(self|linear)_attn\.")


def choices(manifest: dict[str, Any]) -> dict[str, Any]:
    """Those that follow from the fields of a manifest."""
    model = manifest["config"]["model"]
    if model.get("name") != "hf":
        return {}
    chosen: dict[str, Any] = {}
    if model.get("dropout") is not None:
        chosen["dropout_keys"] = _DROPOUT_KEYS
    if model.get("lora_rank"):
        chosen["lora_experts"] = False
    if manifest.get("samples_may_differ"):
        # The first rules made each Hugging Face model a causal one, and never untied its head.
        tied = {"options": {"tie_word_embeddings": True}} if manifest["aliases"] else {}
        chosen |= _CAUSAL | tied
    return chosen


def choices_from_tensors(manifest: Any, tensors: Iterable[str]) -> dict[str, Any]:
    """The model's class, and the layers that the run has put adapters on."""
    model = manifest.config["model"]
    if model.get("name") != "hf":
        return {}
    names = [key.removeprefix("model.") for key in tensors if key.startswith("model.")]
    chosen: dict[str, Any] = {}
    if not model.get("auto_class") and _was_causal(manifest, [*names, *manifest.aliases]):
        chosen |= _CAUSAL
    if manifest.samples_may_differ and model.get("lora_rank"):
        # By the first rules those were all linear layers, even where an adapter never runs.
        layers = {name.partition(".lora_")[0] for name in names if ".lora_" in name}
        chosen["lora_targets"] = sorted({name.rpartition(".")[2] for name in layers})
    return chosen


def _was_causal(manifest: Any, names: list[str]) -> bool:
    """Up to format 4, whatever had a decoder was built as a causal model, with nothing else."""
    data = manifest.data
    if "_target_" not in manifest.config["data"] or data.tokenizer:
        return bool(data.vocab_size) and data.pad_token is None
    # A user's data set does not tell.
    has_encoder = any("encoder" in name.split(".") for name in names)
    return any(map(_OF_A_DECODER.match, names)) and not has_encoder
