"""The sections that say how to train, and what to keep of it."""

import re
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from trainer.config.schema.fields import option
from trainer.config.schema.stages import Stages
from trainer.utils.durations import parse_duration
from trainer.utils.errors import InputError

# The `_target_` of `optimizer=muon`. Stored configs hold it, so it keeps this name.
MUON = "trainer.optim.muon.Muon"


@dataclass
class CrossEntropyConfig:
    """Selects `task=cross_entropy`, which has no keys."""

    name: ClassVar[str] = "cross_entropy"


@dataclass
class OptimizerConfig:
    """The section `optimizer`. Keys that are not declared here end up in `arguments`."""

    target: str = option(
        "torch.optim.AdamW", "The optimizer's class. Other keys in this section are its arguments."
    )
    lr: float = option(1e-3, "Peak learning rate.", at_least=0)
    weight_decay: float | None = option(
        None,
        "Weight decay for parameters of 2 or more dimensions; null is the class's default.",
        at_least=0,
    )
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass
class ScheduleConfig:
    """The section `schedule`: the learning rate's warm-up and decay."""

    warmup: int = option(0, "Steps of linear warm-up.", at_least=0)
    decay: Literal["cosine", "linear", "constant"] = option(
        "cosine", "How the learning rate falls after warm-up: `cosine`, `linear` or `constant`."
    )
    final_ratio: float = option(
        0.1, "The last learning rate, as a share of the peak rate.", at_least=0, at_most=1
    )
    decay_steps: int | None = option(
        None, "Hold the peak rate, and decay over only the last so many steps.", at_least=1
    )

    def __post_init__(self) -> None:
        if self.decay_steps and self.decay == "constant":
            raise InputError(
                "schedule.decay_steps has no effect with schedule.decay=constant; "
                "use schedule.decay=linear or cosine"
            )


@dataclass
class TrainConfig:
    """The section `train`: the run's length, its batch sizes and how a step is computed."""

    steps: int = option(1000, "The length of the schedule, in optimizer steps.", at_least=1)
    epochs: float | None = option(
        None, "In place of `train.steps`: passes over the data, rounded up to a step.", above=0
    )
    stop_at: int | None = option(None, "An earlier step at which to save and exit.", at_least=1)
    global_batch: int = option(32, "Samples per step over all ranks.", at_least=1, at_most=10**8)
    stages: list[dict[str, Any]] = option(
        [], "Entries with a `step`, from which another `global_batch` or mixture `weights` hold."
    )
    micro_batch: int | None = option(
        None,
        "Most samples per forward pass; null derives it from memory, in tokens for records.",
        at_least=1,
    )
    norm_batch: int | None = option(
        None,
        "How many consecutive samples batch norm, or a router's balance loss, takes together; null "
        "is as many as one pass holds at the run's first start.",
        at_least=1,
    )
    seed: int = option(0, "Decides weights, sample order, augmentation and dropout.", at_least=0)
    clip: float | None = option(1.0, "Largest gradient norm; 0 or null for none.", at_least=0)
    ema: float | None = option(
        None,
        "The decay of an average of the weights, which evaluation, `sample` and `export` use.",
        above=0,
        below=1,
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "auto", "`fp32`, `bf16`, `fp16`; `auto` is fp32 on CPU, bf16 on CUDA (fp16 before Ampere)."
    )
    compile: bool | Literal["auto"] = option("auto", "Use `torch.compile`; `auto` is on for CUDA.")
    activation_checkpointing: bool | Literal["selective"] | None = option(
        None,
        "Recompute each block; `selective` keeps attention and every other matmul. "
        "Null is off, or the planner's choice.",
    )
    blocks: list[str] = option(
        [],
        "The modules to shard, recompute and compile one by one, as shell patterns over their "
        "names or classes; empty finds them in the model's lists.",
    )
    loss_chunk: int | None = option(
        None,
        "How many tokens' logits exist at once; 0 is all. Null is as many as make 2^29 logits, "
        "or 128 for records on a CPU.",
        at_least=0,
    )
    float8: bool = option(
        False, "Run the blocks' matmuls in float8, through torchao. Needs the `float8` extra."
    )
    deterministic: bool = option(
        False, "Use only deterministic kernels, which makes runs on CUDA bit-identical."
    )
    device: Literal["auto", "cpu", "cuda"] = option(
        "auto", "`cpu`, `cuda`; `auto` is CUDA if there is one."
    )

    init_from: str | None = option(
        None, "A run directory or a checkpoint whose weights a new run starts from."
    )
    fork_from: str | None = option(
        None,
        "A run directory or a checkpoint that a new run continues, with its optimizer, its step "
        "and its position in the data.",
    )
    max_rollbacks: int = option(3, "How often a diverged run may roll back.", at_least=0)

    @property
    def last_step(self) -> int:
        """The step at which this launch ends: `stop_at`, or else the end of the schedule."""
        return self.stop_at or self.steps

    @property
    def by_stage(self) -> Stages:
        """The batch size and the mixture weights of every step."""
        return Stages(self.global_batch, self.stages)

    @property
    def largest_batch(self) -> int:
        """The largest global batch of any stage."""
        return max(self.by_stage.batch_sizes)

    def tokens_at_once(self, vocabulary: int) -> int | None:
        """How many tokens' logits the chunked loss computes at a time, or None for all.

        fp16 is never chunked, because its loss scale has to come before the logits' gradient.
        """
        if self.loss_chunk == 0 or self.precision == "fp16":
            return None
        return self.loss_chunk or 128 * max(1, 2**22 // vocabulary)

    def __post_init__(self) -> None:
        Stages(self.global_batch, self.stages)
        if self.init_from and self.fork_from:
            raise InputError(
                "a run starts from train.init_from or from train.fork_from; set the other to null"
            )


@dataclass
class LoaderConfig:
    """The section `loader`: how batches are loaded."""

    workers: int | None = option(
        None,
        "Loading processes per rank; null is up to 8 on CUDA, and on CPU 1 for image files.",
        at_least=0,
    )


@dataclass
class EvalConfig:
    """The section `eval`: how often to evaluate, and on how much."""

    every: int = option(500, "Steps between evaluations; 0 turns evaluation off.", at_least=0)
    samples: int | None = option(
        None, "Score only so many samples, spread over the set.", at_least=1
    )
    patience: int | None = option(
        None, "Stop after so many evaluations with no better `checkpoint.best_metric`.", at_least=1
    )
    min_improvement: float = option(0.0, "By how much it has to be better for that.", at_least=0)
    prompts: list[str] = option([], "Texts that a language model continues at each evaluation.")
    new_tokens: int = option(100, "How many tokens it adds to each of them.", at_least=1)


@dataclass
class LogConfig:
    """The section `log`: where metrics go, and which steps are profiled."""

    every: int = option(10, "Steps between logged rows of metrics.", at_least=1)
    tensorboard: bool = option(
        False, "Also write `RUN_DIR/tensorboard`. Needs the `tensorboard` extra."
    )
    prometheus_port: int | None = option(
        None,
        "Serve `/metrics` on this port of rank 0's node. Needs the `prometheus` extra.",
        at_least=1,
        at_most=65535,
    )
    prometheus_address: str = option(
        "127.0.0.1", "The address to serve `/metrics` on; `0.0.0.0` lets anyone read them."
    )
    profile_steps: list[int] = option([], "Steps to trace with `torch.profiler`.", at_least=1)
    profile_ranks: list[int] = option([0], "The ranks that trace `log.profile_steps`.", at_least=0)
    tracker_timeout: float = option(
        20.0, "Seconds that trackers get to catch up once training has ended.", at_least=0
    )


@dataclass
class HealthConfig:
    """The section `health`: the checks on ranks and replicas, and the limits on power and heat."""

    slow_ratio: float = option(
        1.3, "A rank is slow if it keeps taking this many times as long as the others.", above=1
    )
    checksum_every: int = option(
        100, "Steps between comparisons of replicas; 0 is off.", at_least=0
    )
    power_budget: float | None = option(None, "Watts for all of the run's GPUs together.", above=0)
    max_temperature: float | None = option(
        None, "The temperature limit for each device, in °C.", above=0, below=150
    )

    @property
    def governed(self) -> bool:
        """Whether a power budget or a temperature limit is set."""
        return bool(self.power_budget or self.max_temperature)


@dataclass
class CheckpointConfig:
    """The section `checkpoint`: when and where to save, and what to keep."""

    every: int | str = option(
        "auto",
        "How often to save: in steps (0: only at the end), as a duration (`90s`, `10m`, `2h`), or "
        "`auto`.",
        at_least=0,
    )
    keep: int = option(3, "How many of the newest checkpoints to keep.", at_least=1)
    keep_every: int = option(0, "Also save and keep the multiples of this step.", at_least=0)
    keep_best: int = option(
        0, "Also keep this many best checkpoints; each evaluation then saves.", at_least=0
    )
    best_metric: str = option(
        "val_loss", "The logged metric that decides which step is best, such as `val_f1/dev`."
    )
    best_mode: Literal["auto", "min", "max"] = option(
        "auto", "`min` or `max`; `auto` is `min` for a loss and `max` for `val_accuracy`."
    )
    dir: str | None = option(
        None, "Where checkpoints go: a folder or `s3://…`; null is `RUN_DIR/checkpoints`."
    )

    retry_seconds: float = option(
        3600.0,
        "For how long a failing disk, absent data or a stuck callback is tried again.",
        at_least=0,
    )
    check_samples: bool = option(
        True, "Refuse an iterable data set that gives a resume other samples than it gave before."
    )

    def __post_init__(self) -> None:
        if isinstance(self.every, str) and self.every != "auto" and not self.seconds:
            raise InputError(
                f"checkpoint.every={self.every} must be a number of steps, "
                "a duration such as 90s, 10m or 2h, or auto"
            )
        if self.dir and "://" in self.dir and not re.fullmatch(r"s3://[\w.-]+(/.*)?", self.dir):
            raise InputError("checkpoint.dir must be a folder, or s3://BUCKET/FOLDER")
        known = re.match(r"(val_)?loss($|[_/])|val_accuracy($|/)", self.best_metric)
        if self.best_mode == "auto" and not known:
            raise InputError(
                f"is a higher or a lower checkpoint.best_metric={self.best_metric} better? "
                "Add checkpoint.best_mode=max or min"
            )

    @property
    def best_sign(self) -> int:
        """The factor on `best_metric` that makes the best value the lowest."""
        if self.best_mode == "auto":
            return -1 if self.best_metric.startswith("val_accuracy") else 1
        return -1 if self.best_mode == "max" else 1

    @property
    def folder(self) -> str | None:
        """The configured `dir` if it is a folder, or None if it is a URL or not set."""
        return self.dir if self.dir and "://" not in self.dir else None

    @property
    def seconds(self) -> float | None:
        """The time between saves if `every` is a duration, else None."""
        return parse_duration(str(self.every))


@dataclass
class WandbConfig:
    """The section `wandb`: logging to Weights & Biases."""

    mode: Literal["auto", "online", "offline", "disabled"] = option(
        "auto",
        "`online`, `offline`, `disabled`; `auto` is wandb's own mode, and off without a login.",
    )
    project: str | None = option(None, "The W&B project; null is `WANDB_PROJECT`, else `pitstop`.")
    entity: str | None = option(None, "The W&B user or team; null is the account's default.")
    name: str | None = option(None, "The run's name in W&B; null is the run directory's name.")
