"""Says why a model cannot take a layout. The config check, the planner and the engines ask here.

It imports no torch, so that a built-in model is refused or planned at once.
"""

import math
from dataclasses import dataclass, field, replace

from trainer.config.schema import Config
from trainer.config.schema.custom import Custom
from trainer.config.schema.model import CNNConfig, DecoderConfig, TorchvisionModelConfig
from trainer.config.schema.strategy import DeepSpeedConfig, FSDPConfig, StrategyConfig
from trainer.config.schema.training import MUON
from trainer.utils.errors import InputError, nearest

DEGREES = ("tp", "pp", "cp", "ep")
NO_ATTENTION = (
    "needs model=gpt, model=llama or a Hugging Face decoder, whose attention Pitstop can reach"
)
NO_EXPERTS = "needs model=llama with model.experts, or a Hugging Face mixture of experts"


@dataclass(frozen=True)
class Splits:
    """The ways in which a model can be split. What is not known yet is left empty.

    Each size comes with the name that a message gives it.
    """

    # For each degree that has to stay 1: why, as the rest of a sentence after `strategy.tp=2`.
    obstacles: dict[str, str] = field(default_factory=dict)
    # What `tp` has to divide, and under FSDP's sequence parallelism also a sample's positions.
    tp: dict[str, int] = field(default_factory=dict)
    positions: dict[str, int] = field(default_factory=dict)
    # What `cp` times `tp`, and `ep`, have to divide, and the most stages that there can be.
    heads: dict[str, int] = field(default_factory=dict)
    experts: dict[str, int] = field(default_factory=dict)
    blocks: dict[str, int] = field(default_factory=dict)
    # Whether its plan has more than the plain columns and rows that DeepSpeed can cut.
    needs_fsdp_for_tp: bool = False


def splits_by_config(config: Config) -> Splits:
    """What the config alone tells. `trainer.models.splits` has the rest, once a model is built."""
    model = config.model
    obstacles = {"cp": NO_ATTENTION, "ep": NO_EXPERTS}
    if isinstance(model, Custom):
        return Splits(obstacles)
    if isinstance(model, CNNConfig | TorchvisionModelConfig):
        unsplit = f"does not go with model={model.name}, which can only be sharded"
        return Splits(obstacles | dict.fromkeys(("tp", "pp"), unsplit))
    if not isinstance(model, DecoderConfig):
        return Splits()
    experts = getattr(model, "experts", None)
    kv_heads = getattr(model, "kv_heads", None) or model.heads
    hidden = {} if experts else {"model.hidden": model.mlp_width}  # Experts stay whole.
    context = "model.context" if config.context == model.context else "data.context"
    return Splits(
        obstacles={} if experts else {"ep": NO_EXPERTS},
        tp={"model.heads": model.heads, "model.kv_heads": kv_heads} | hidden,
        positions={context: config.context or model.context},
        heads={"model.heads": model.heads},
        experts={"model.experts": experts} if experts else {},
        blocks={"model.layers": model.layers},
    )


def require_layout(config: Config, splits: Splits | None = None) -> None:
    """Refuses a strategy that the model cannot take, by default as far as the config tells."""
    if reason := why_not(config, config.strategy, splits or splits_by_config(config)):
        raise InputError(reason)


def why_not(config: Config, strategy: StrategyConfig, splits: Splits) -> str | None:
    """Why a model with these `splits` cannot train under `strategy`, or None if it can."""
    if not isinstance(strategy, FSDPConfig | DeepSpeedConfig):
        return None
    if reason := _conflict(config, strategy):
        return reason
    degrees = {key: getattr(strategy, key, 1) for key in DEGREES}
    for key, obstacle in splits.obstacles.items():
        if degrees[key] > 1:
            return f"strategy.{key}={degrees[key]} {obstacle}; use strategy.{key}=1"
    tp = strategy.tp
    if tp > 1 and splits.needs_fsdp_for_tp and isinstance(strategy, DeepSpeedConfig):
        return (
            f"strategy.tp={tp} has to cut this model by more than plain columns and rows, which "
            "DeepSpeed cannot; use strategy=fsdp"
        )
    per_rank = " / strategy.tp" if tp > 1 else ""
    sizes = {
        "tp": splits.tp | (splits.positions if isinstance(strategy, FSDPConfig) else {}),
        "cp": {f"{name}{per_rank}": heads // tp for name, heads in splits.heads.items()},
        "ep": splits.experts,
    }
    for key, named in sizes.items():
        if odd := next((name for name, size in named.items() if size % degrees[key]), None):
            common = math.gcd(*named.values())
            fitting = nearest(degrees[key], [n for n in range(1, common + 1) if not common % n])
            return (
                f"strategy.{key}={degrees[key]} does not divide {odd}={named[odd]}; use {fitting}"
            )
    for name, blocks in splits.blocks.items():
        if strategy.stages > blocks:
            fit = [n for n in range(1, blocks + 1) if replace(strategy, pp=n).stages <= blocks]
            return (
                f"strategy.pp={strategy.pp} makes {strategy.stages} stages of {name}={blocks}; "
                f"use {nearest(strategy.pp, fit)}"
            )
    return None


def _conflict(config: Config, strategy: FSDPConfig | DeepSpeedConfig) -> str | None:
    """Why the strategy does not go with the rest of the config, whatever the model."""
    train = config.train
    zero_bubble = getattr(strategy, "schedule", None) == "zero_bubble" and strategy.pp > 1
    for key, value in (("compile", True), ("activation_checkpointing", "selective")):
        if zero_bubble and getattr(train, key) == value:
            return (
                f"strategy.schedule=zero_bubble cannot split a backward pass under "
                f"train.{key}={str(value).lower()}; use strategy.schedule=interleaved, "
                f"or train.{key}=false"
            )
    if getattr(strategy, "zero", 0) == 3 and train.activation_checkpointing == "selective":
        return (
            "strategy.zero=3 gathers weights inside a block, which selective recomputation cannot "
            "repeat; use train.activation_checkpointing=true, or strategy=fsdp"
        )
    if getattr(config.model, "quantize", None):
        if isinstance(strategy, DeepSpeedConfig):
            return "model.quantize does not go with DeepSpeed; use strategy=fsdp or ddp"
        if strategy.tp > 1:
            return "model.quantize does not go with tensor parallelism; use strategy.tp=1"
    if train.float8 and strategy.tp > 1:
        return "train.float8 does not go with tensor parallelism; use strategy.tp=1"
    if isinstance(strategy, DeepSpeedConfig) and uses_muon(config):
        return (
            "optimizer=muon needs whole matrices, and strategy=deepspeed hands an optimizer flat "
            "pieces of them; use strategy=fsdp or ddp"
        )
    return None


def uses_muon(config: Config) -> bool:
    """Whether the run's optimizer, or that of a parameter group, is Muon."""
    groups = config.param_groups.entries.values()
    own = [group.optimizer.get("_target_") for group in groups if group.optimizer]
    return MUON in (config.optimizer.target, *own)
