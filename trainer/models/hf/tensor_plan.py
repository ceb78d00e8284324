"""Reads how to split a model from the plan that `transformers` ships in its config."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from torch import nn

from trainer.models.architectures import by_layer
from trainer.models.plan import LibraryPlan
from trainer.models.spec import ModelSpec

# The library's styles, each with the fields of a `LibraryPlan` that name such a module.
_FIELDS = {
    "colwise": ["columns"],
    "unit_colwise": ["columns"],
    "rowwise": ["rows"],
    "colwise_gather_output": ["columns", "gathered"],
    "rowwise_split_input": ["rows", "gathered"],
    "replicated_with_grad_allreduce": ["per_head"],
    "mla_kv_a_proj": ["latent"],
    # These are right as they are, and whole on each rank.
    **{style: [] for style in ("local_params", "replicate")},
    **{style: [] for style in ("embedding_rowwise", "embedding_colwise")},
}


def shipped_plan(model: Any, spec: ModelSpec) -> LibraryPlan | None:
    """The plan of the text model's blocks, if it has one list of them.

    What keeps it from tensor parallelism goes into `spec.obstacles`.
    """
    settings = model.config.get_text_config()
    body = spec.decoder or ""
    lists = [
        name
        for name, module in model.get_submodule(body).named_modules(prefix=body)
        if isinstance(module, nn.ModuleList)
        and module.state_dict()
        and not re.search(r"\.\d", name)
    ]
    # Those of a tower lie deeper, also where the text model has the tower inside it.
    outermost = min((name.count(".") for name in lists), default=0)
    found = [name for name in lists if name.count(".") == outermost]
    if len(found) > 1:
        found = [
            name for name in found if name.split(".")[-1] in (settings.base_model_pp_plan or ())
        ]
    if len(found) != 1 or model.config.is_encoder_decoder:
        return None
    plan = LibraryPlan(blocks=found[0], rope_size=getattr(settings, "qk_rope_head_dim", 0))
    fields = _fields(model, plan, spec, settings.base_model_tp_plan or {})
    if not fields["columns"]:
        spec.obstacles.setdefault("tp", "transformers has no plan that cuts its blocks")
    plan = replace(plan, **fields) if "tp" not in spec.obstacles else plan
    return replace(plan, heads=_heads(model, plan, settings))


def _fields(model: Any, plan: LibraryPlan, spec: ModelSpec, styles: dict[str, str]) -> Any:
    """The names that each field of the plan gets. Experts stay whole, for `ep` to spread."""
    fields: dict[str, dict[str, None]] = defaultdict(dict)
    patterns = {re.sub(r"^[^*]*\*\.", "", key): style for key, style in styles.items()}
    for block in plan.block_list(model):
        for name, part in (*block.named_modules(), *block.named_parameters()):
            style = patterns.get(re.sub(r"\b\d+\b", "*", name))
            if style is None or _is_of_experts(block, name):
                continue
            if style == "colwise" and isinstance(part, nn.Parameter):
                fields["sliced"][name] = None
            elif style not in _FIELDS:
                spec.obstacles["tp"] = f"its plan in transformers has the unknown style {style}"
            for field in _FIELDS.get(style, ()) if isinstance(part, nn.Module) else ():
                fields[field][name] = None
    return defaultdict(list, {field: list(names) for field, names in fields.items()})


def _is_of_experts(block: nn.Module, name: str) -> bool:
    """Whether it is a stack of matrices, or the module that has one."""
    parameters = block.named_parameters()
    return any(p.ndim == 3 and name in (key, key.rpartition(".")[0]) for key, p in parameters)


def _heads(model: Any, plan: LibraryPlan, settings: Any) -> int | None:
    """What the degree has to divide so that no head is cut. The layers may differ in that."""
    counts = []
    for block in plan.block_list(model):
        for name in plan.names_in(block, [n for n in plan.columns if n not in plan.gathered]):
            attention = block.get_submodule(name.rpartition(".")[0])
            if hasattr(attention, "is_causal"):
                width = len(block.get_parameter(f"{name}.weight"))
                size = getattr(attention, "head_dim", None)
                counts.append(width // size if size and not width % size else 0)
    return math.gcd(*by_layer(settings, "num_attention_heads"), *counts) if counts else None
