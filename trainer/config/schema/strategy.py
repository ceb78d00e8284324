"""The section `strategy`."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from trainer.config.schema.fields import option
from trainer.utils.errors import InputError


@dataclass
class DDPConfig:
    """Selects `strategy=ddp`, which has no keys."""

    name: ClassVar[str] = "ddp"


@dataclass
class SplitConfig:
    """The keys of every strategy that offers tensor and pipeline parallelism."""

    tp: int = option(1, "Tensor-parallel degree, within a node.", at_least=1)
    pp: int = option(1, "Pipeline degree. The remaining ranks are data-parallel.", at_least=1)

    @property
    def stages(self) -> int:
        """The number of pipeline stages."""
        return self.pp


@dataclass
class FSDPConfig(SplitConfig):
    """The keys of `strategy=fsdp`."""

    name: ClassVar[str] = "fsdp"
    replicas: int = option(
        1, "Full copies of the model, each sharded over its own ranks (HSDP).", at_least=1
    )
    cp: int = option(1, "Context-parallel degree: the ranks that share each sequence.", at_least=1)
    ep: int = option(
        1, "Expert-parallel degree, formed from the data and context ranks.", at_least=1
    )
    schedule: Literal["gpipe", "1f1b", "interleaved", "zero_bubble"] = option(
        "1f1b",
        "The pipeline schedule: `gpipe`, `1f1b`, or with two stages per rank `interleaved` or "
        "`zero_bubble`.",
    )
    offload: bool = option(False, "Keep shards of weights and optimizer in host memory.")
    keep_gathered: bool = option(
        False, "Gather the weights once a step, and not twice in each pass. It takes more memory."
    )
    async_tp: bool = option(
        False, "Overlap tensor parallelism's collectives with its matmuls, in compiled GPU runs."
    )

    def __post_init__(self) -> None:
        if self.async_tp and self.tp == 1:
            raise InputError("strategy.async_tp has no effect without strategy.tp")

    @property
    def stages(self) -> int:
        """The number of pipeline stages. A looped schedule puts two on each rank."""
        looped = self.pp > 1 and self.schedule in ("interleaved", "zero_bubble")
        return self.pp * (2 if looped else 1)


@dataclass
class DeepSpeedConfig(SplitConfig):
    """The keys of `strategy=deepspeed`."""

    name: ClassVar[str] = "deepspeed"
    zero: int = option(1, "ZeRO stage: 1 shards the optimizer, 2 also gradients, 3 also weights.")
    offload: bool = option(False, "Keep and step the optimizer's state in host memory.")
    config: str | None = option(None, "A DeepSpeed JSON file with further settings.")

    def __post_init__(self) -> None:
        if self.pp > 1 and self.zero != 1:
            reason = "clips by one stage's norm" if self.zero == 0 else "cannot run"
            raise InputError(
                f"DeepSpeed's pipeline {reason} at strategy.zero={self.zero}; "
                "use strategy.zero=1, or strategy=fsdp"
            )
        if self.zero not in (1, 2, 3):
            raise InputError(f"strategy.zero={self.zero} must be 1, 2 or 3; or use strategy=ddp")
        if self.tp > 1 and self.zero == 3:
            raise InputError(
                f"strategy.tp={self.tp} does not go with strategy.zero=3; "
                "use strategy.zero=1 or 2, or strategy=fsdp"
            )


@dataclass
class AutoConfig:
    """The keys of `strategy=auto`, under which the planner chooses the strategy."""

    name: ClassVar[str] = "auto"
    tp: int | None = option(
        None, "Tensor-parallel degree; null leaves it to the planner.", at_least=1
    )
    pp: int | None = option(None, "Pipeline degree; null leaves it to the planner.", at_least=1)
    cp: int | None = option(
        None, "Context-parallel degree; null leaves it to the planner.", at_least=1
    )
    ep: int | None = option(
        None, "Expert-parallel degree; null leaves it to the planner.", at_least=1
    )


StrategyConfig = DDPConfig | FSDPConfig | DeepSpeedConfig | AutoConfig
