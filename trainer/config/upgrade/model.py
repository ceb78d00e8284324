"""The keys of the section `model` that keep an earlier release's model as it was."""

from collections.abc import Iterable
from typing import Any


def choices(manifest: dict[str, Any]) -> dict[str, Any]:
    """Those that follow from the fields of a manifest."""
    if manifest["config"]["model"].get("name") != "hf" or not manifest.get("samples_may_differ"):
        return {}
    # The first rules made each Hugging Face model a causal one, and never untied its head.
    tied = {"options": {"tie_word_embeddings": True}} if manifest["aliases"] else {}
    return {"auto_class": "AutoModelForCausalLM"} | tied


def choices_from_tensors(manifest: Any, tensors: Iterable[str]) -> dict[str, Any]:
    """The layers that the run has put adapters on.

    By the first rules those were all linear layers, even where an adapter never runs.
    """
    model = manifest.config["model"] if manifest.samples_may_differ else {}
    if model.get("name") != "hf" or not model.get("lora_rank"):
        return {}
    layers = {key.partition(".lora_")[0] for key in tensors if ".lora_" in key}
    return {"lora_targets": sorted({name.rpartition(".")[2] for name in layers})}
