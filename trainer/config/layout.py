"""Checks that the model can be split as the strategy asks."""

from dataclasses import replace

from trainer.config.schema import Config
from trainer.config.schema.custom import Custom
from trainer.config.schema.model import DecoderConfig, HFModelConfig, ModelConfig
from trainer.config.schema.strategy import DeepSpeedConfig, FSDPConfig, SplitConfig
from trainer.config.schema.training import MUON
from trainer.utils.errors import InputError, nearest, require_divisor


def check_model(config: Config) -> None:
    """Refuses a model or a training option that does not fit the strategy's split.

    A user's own model is checked against its plan later, once it is built.
    """
    strategy = config.strategy
    model = config.model
    if not isinstance(strategy, SplitConfig):
        return
    zero_bubble = isinstance(strategy, FSDPConfig) and strategy.schedule == "zero_bubble"
    train = config.train
    for key, value in (("compile", True), ("activation_checkpointing", "selective")):
        if zero_bubble and strategy.pp > 1 and getattr(train, key) == value:
            raise InputError(
                f"strategy.schedule=zero_bubble cannot split a backward pass under "
                f"train.{key}={str(value).lower()}; use strategy.schedule=interleaved, "
                f"or train.{key}=false"
            )
    if getattr(strategy, "zero", 0) == 3 and train.activation_checkpointing == "selective":
        raise InputError(
            "strategy.zero=3 gathers weights inside a block, which selective recomputation cannot "
            "repeat; use train.activation_checkpointing=true, or strategy=fsdp"
        )
    if config.train.float8 and strategy.tp > 1:
        raise InputError("train.float8 does not go with tensor parallelism; use strategy.tp=1")
    if isinstance(strategy, DeepSpeedConfig) and uses_muon(config):
        raise InputError(
            "optimizer=muon needs whole matrices, and strategy=deepspeed hands an optimizer flat "
            "pieces of them; use strategy=fsdp or ddp"
        )
    if isinstance(strategy, FSDPConfig) and not isinstance(model, HFModelConfig):
        _check_context_and_experts(strategy, model)
    if isinstance(model, Custom | HFModelConfig):
        return
    if not isinstance(model, DecoderConfig):
        if strategy.tp * strategy.pp > 1:
            raise InputError(f"model={model.name} can only be sharded; use strategy.tp=1 and pp=1")
        return
    for key, size in _sharded_sizes(config).items():
        if size % strategy.tp:
            valid = [n for n in range(1, model.heads + 1) if can_split(config, n, 1)]
            raise InputError(
                f"strategy.tp={strategy.tp} does not divide {key}={size}; "
                f"use {nearest(strategy.tp, valid)}"
            )
    if strategy.stages > model.layers:
        valid = [n for n in range(1, model.layers + 1) if can_split(config, 1, n)]
        raise InputError(
            f"strategy.pp={strategy.pp} makes {strategy.stages} stages of "
            f"model.layers={model.layers}; use {nearest(strategy.pp, valid)}"
        )


def uses_muon(config: Config) -> bool:
    """Whether the run's optimizer, or that of a parameter group, is Muon."""
    groups = config.param_groups.entries.values()
    own = [group.optimizer.get("_target_") for group in groups if group.optimizer]
    return MUON in (config.optimizer.target, *own)


def _check_context_and_experts(strategy: FSDPConfig, model: ModelConfig) -> None:
    if strategy.cp > 1 and not isinstance(model, DecoderConfig):
        raise InputError(
            f"strategy.cp={strategy.cp} needs model=gpt, model=llama or a Hugging Face decoder, "
            "whose attention Pitstop can reach; use strategy.cp=1"
        )
    if isinstance(model, DecoderConfig) and not model.heads % strategy.tp:
        require_heads_for(strategy.cp, strategy.tp, "model.heads", model.heads)
    experts = getattr(model, "experts", None)
    if strategy.ep > 1 and not experts:
        raise InputError(
            f"strategy.ep={strategy.ep} needs model=llama with model.experts, or Hugging Face's "
            "Mixtral or Qwen3-MoE; use strategy.ep=1"
        )
    require_divisor("strategy.ep", strategy.ep, "model.experts", experts or 1)


def require_heads_for(cp: int, tp: int, key: str, heads: int) -> None:
    """Refuses a context-parallel degree that does not divide a rank's attention heads."""
    require_divisor("strategy.cp", cp, f"{key} / strategy.tp" if tp > 1 else key, heads // tp)


def _sharded_sizes(config: Config) -> dict[str, int]:
    """The sizes that the tensor-parallel degree has to divide, by config key."""
    model = config.model
    assert isinstance(model, DecoderConfig)
    sizes = {
        "model.heads": model.heads,
        "model.kv_heads": getattr(model, "kv_heads", None) or model.heads,
        "model.hidden": model.mlp_width,
    }
    if getattr(model, "experts", None):  # They stay whole.
        del sizes["model.hidden"]
    if isinstance(config.strategy, FSDPConfig):  # For sequence parallelism.
        key = "model.context" if config.context == model.context else "data.context"
        sizes[key] = config.context or model.context
    return sizes


def can_split(config: Config, tp: int, pp: int) -> bool:
    """Whether a built-in decoder's sizes allow these degrees. For other models it is True."""
    if not isinstance(config.model, DecoderConfig) or not isinstance(config.strategy, SplitConfig):
        return True
    stages = replace(config.strategy, pp=pp).stages
    if stages > config.model.layers:
        return False
    return all(size % tp == 0 for size in _sharded_sizes(config).values())
