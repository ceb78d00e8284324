"""The typed schema of the config, and the checks that span several keys."""

import re
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from trainer.cluster import ClusterConfig
from trainer.errors import InputError
from trainer.settings.fields import option


@dataclass
class Custom:
    """A user's own part: its `_target_`, and the keyword arguments written beside it."""

    target: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass
class DecoderConfig:
    layers: int = option(4, "Transformer blocks.", at_least=1)
    heads: int = option(4, "Attention heads.", at_least=1)
    width: int = option(128, "Size of the residual stream.", at_least=1)
    context: int = option(64, "Tokens in a sample.", at_least=1)
    hidden: int | None = option(
        None, "Width inside the MLP; null is 4 widths (gpt) or about 8/3 (llama).", at_least=1
    )
    vocab_size: int | None = option(None, "Null takes it from the data.", at_least=1)
    dropout: float = option(0.0, "Dropout probability.", at_least=0, below=1)
    bias: bool = option(False, "Biases in linear layers and layer norms.")
    tie: bool = option(True, "The output head shares the token embedding's weights.")

    def __post_init__(self) -> None:
        require_divisor("model.heads", self.heads, "model.width", self.width)

    @property
    def mlp_width(self) -> int:
        return self.hidden or 4 * self.width


@dataclass
class GPTConfig(DecoderConfig):
    name: ClassVar[str] = "gpt"


@dataclass
class LlamaConfig(DecoderConfig):
    name: ClassVar[str] = "llama"
    kv_heads: int | None = option(None, "Key/value heads; null is `model.heads`.", at_least=1)
    rope_theta: float = option(10000.0, "Base of the rotary frequencies.", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_divisor("model.kv_heads", self.kv_heads or self.heads, "model.heads", self.heads)
        if self.width // self.heads % 2:
            raise InputError(
                f"model.width={self.width} over model.heads={self.heads} is odd; "
                "rotary embeddings need an even head size"
            )

    @property
    def mlp_width(self) -> int:
        return self.hidden or 32 * -(-8 * self.width // (3 * 32))


@dataclass
class CNNConfig:
    name: ClassVar[str] = "cnn"
    channels: list[int] = option([32, 64], "Outputs of each 3x3 convolution.", at_least=1)
    hidden: int = option(128, "Width of the hidden linear layer.", at_least=1)
    dropout: float = option(0.0, "Dropout probability.", at_least=0, below=1)
    classes: int | None = option(None, "Null takes it from the data.", at_least=1)


@dataclass
class TorchvisionModelConfig:
    name: ClassVar[str] = "torchvision"
    arch: str = option("resnet18", "Any classifier in `torchvision.models`.")
    classes: int | None = option(None, "Null takes it from the data.", at_least=1)
    options: dict[str, Any] = option({}, "More arguments for its constructor.")


@dataclass
class TextConfig:
    name: ClassVar[str] = "text"
    path: str = option("", "A text file, or a folder of them. Required.")
    pattern: str = option("**/*.txt", "Which files of a folder to read, in either letter case.")
    encoding: str = option("utf-8", "For files without a byte-order mark.")
    tokenizer: Literal["byte", "char"] = option(
        "byte", "`byte` (UTF-8), or `char`: the corpus's characters."
    )
    context: int | None = option(None, "Tokens in a sample; null is `model.context`.", at_least=1)
    val_fraction: float = option(0.1, "Share held out, from the end.", at_least=0, below=1)

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise InputError(f"data.encoding={self.encoding} is not a known encoding") from None


@dataclass
class TorchvisionDataConfig:
    name: ClassVar[str] = "torchvision"
    path: str = option("", "The data set's folder. Required.")
    dataset: str = option("FashionMNIST", "A classification set in `torchvision.datasets`.")
    download: bool = option(False, "Let torchvision fetch it into `data.path`.")
    train_split: str = option("train", "The split to train on.")
    val_split: str | None = option("test", "The split to evaluate on; null for none.")
    image_size: int | None = option(None, "Resize and crop to this square.", at_least=1)
    augment: bool = option(False, "Random crops and horizontal flips while training.")
    mean: float | list[float] = option(0.5, "Subtracted from pixels in [0, 1]; one, or RGB.")
    std: float | list[float] = option(0.25, "Then divides them; one, or RGB.", above=0)
    options: dict[str, Any] = option({}, "More arguments for its constructor.")


@dataclass
class CrossEntropyConfig:
    name: ClassVar[str] = "cross_entropy"


@dataclass
class DDPConfig:
    name: ClassVar[str] = "ddp"


@dataclass
class SplitConfig:
    tp: int = option(1, "Tensor-parallel degree, within a node.", at_least=1)
    pp: int = option(1, "Pipeline degree. The remaining ranks are data-parallel.", at_least=1)

    @property
    def stages(self) -> int:
        return self.pp


@dataclass
class FSDPConfig(SplitConfig):
    name: ClassVar[str] = "fsdp"
    replicas: int = option(1, "Full copies, each sharded over its own ranks (HSDP).", at_least=1)
    schedule: Literal["gpipe", "1f1b", "interleaved", "zero_bubble"] = option(
        "1f1b", "`gpipe`, `1f1b`, or with two stages a rank `interleaved` or `zero_bubble`."
    )
    offload: bool = option(False, "Keep shards of weights and optimizer in host memory.")

    @property
    def stages(self) -> int:
        looped = self.pp > 1 and self.schedule in ("interleaved", "zero_bubble")
        return self.pp * (2 if looped else 1)


@dataclass
class DeepSpeedConfig(SplitConfig):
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
class OptimizerConfig:
    target: str = option("torch.optim.AdamW", "Its class. Other keys here are its arguments.")
    lr: float = option(1e-3, "Peak learning rate.", at_least=0)
    weight_decay: float | None = option(
        None, "For parameters of 2 or more dimensions; null is the class's default.", at_least=0
    )
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass
class ScheduleConfig:
    warmup: int = option(0, "Steps of linear warm-up.", at_least=0)
    decay: Literal["cosine", "linear", "constant"] = option(
        "cosine", "`cosine`, `linear` or `constant`."
    )
    final_ratio: float = option(0.1, "Last rate over the peak rate.", at_least=0, at_most=1)


@dataclass
class TrainConfig:
    steps: int = option(1000, "Length of the schedule.", at_least=1)
    stop_at: int | None = option(None, "An earlier step at which to save and exit.", at_least=1)
    global_batch: int = option(32, "Samples per step over all ranks.", at_least=1)
    micro_batch: int | None = option(
        None, "Most samples per forward pass; null derives it from memory.", at_least=1
    )
    seed: int = option(0, "Decides weights, sample order, augmentation and dropout.", at_least=0)
    clip: float | None = option(1.0, "Largest gradient norm; 0 or null for none.", at_least=0)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "auto", "`fp32`, `bf16`, `fp16`; `auto` is fp32 on CPU, bf16 on CUDA (fp16 before Ampere)."
    )
    compile: bool | Literal["auto"] = option("auto", "`torch.compile`; `auto` is on for CUDA.")
    activation_checkpointing: bool = option(False, "Recompute each block in the backward pass.")
    deterministic: bool = option(False, "Only deterministic kernels: bit-identity on CUDA.")
    device: Literal["auto", "cpu", "cuda"] = option(
        "auto", "`cpu`, `cuda`; `auto` is CUDA if there is one."
    )

    init_from: str | None = option(
        None, "A run directory or a checkpoint whose weights a new run starts from."
    )
    max_rollbacks: int = option(3, "How often a diverged run may roll back.", at_least=0)

    @property
    def last_step(self) -> int:
        return self.stop_at or self.steps

    def __post_init__(self) -> None:
        if self.stop_at and self.stop_at > self.steps:
            raise InputError(f"train.stop_at={self.stop_at} is past train.steps={self.steps}")


@dataclass
class LoaderConfig:
    workers: int | None = option(
        None, "Loading processes per rank; null is up to 8 on CUDA and 0 on CPU.", at_least=0
    )


@dataclass
class EvalConfig:
    every: int = option(500, "In steps; 0 turns evaluation off.", at_least=0)
    samples: int | None = option(None, "Score only the first so many samples.", at_least=1)


@dataclass
class LogConfig:
    every: int = option(10, "In steps.", at_least=1)
    tensorboard: bool = option(False, "Also write `RUN_DIR/tensorboard`. Needs the extra.")
    tracker_timeout: float = option(
        20.0, "Seconds that trackers get to catch up once training has ended.", at_least=0
    )


@dataclass
class CheckpointConfig:
    every: int | str = option(
        "auto", "Steps (0: only at the end), a duration (`90s`, `10m`, `2h`) or `auto`.", at_least=0
    )
    keep: int = option(3, "How many of the newest to keep.", at_least=1)
    keep_every: int = option(0, "Also save and keep the multiples of this step.", at_least=0)
    keep_best: int = option(0, "Also keep so many best; each evaluation then saves.", at_least=0)
    best_metric: Literal["val_loss", "val_accuracy"] = option(
        "val_loss", "What best means: the lowest `val_loss`, or the highest `val_accuracy`."
    )
    dir: str | None = option(None, "A folder or `s3://…`; null is `RUN_DIR/checkpoints`.")

    def __post_init__(self) -> None:
        if isinstance(self.every, str) and self.every != "auto" and not self.seconds:
            raise InputError(
                f"checkpoint.every={self.every} must be a number of steps, "
                "a duration such as 90s, 10m or 2h, or auto"
            )
        if self.dir and "://" in self.dir and not re.fullmatch(r"s3://[\w.-]+(/.*)?", self.dir):
            raise InputError("checkpoint.dir must be a folder, or s3://BUCKET/FOLDER")

    @property
    def folder(self) -> str | None:
        """`dir`, unless that is a URL."""
        return self.dir if self.dir and "://" not in self.dir else None

    @property
    def seconds(self) -> float | None:
        match = re.fullmatch(r"(\d+(?:\.\d+)?)([smh])", str(self.every))
        return float(match[1]) * {"s": 1, "m": 60, "h": 3600}[match[2]] if match else None


@dataclass
class WandbConfig:
    mode: Literal["auto", "online", "offline", "disabled"] = option(
        "auto", "`online`, `offline`, `disabled`; `auto` is online if there are credentials."
    )
    project: str | None = option(None, "Null is `WANDB_PROJECT`, else `pitstop`.")
    entity: str | None = option(None, "Null is the account's default.")
    name: str | None = option(None, "Null is the run directory's name.")


ModelConfig = GPTConfig | LlamaConfig | CNNConfig | TorchvisionModelConfig | Custom
DataConfig = TextConfig | TorchvisionDataConfig | Custom
StrategyConfig = DDPConfig | FSDPConfig | DeepSpeedConfig


@dataclass
class Config(ClusterConfig):
    model: ModelConfig
    data: DataConfig
    task: CrossEntropyConfig | Custom
    strategy: StrategyConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    train: TrainConfig
    loader: LoaderConfig
    eval: EvalConfig
    log: LogConfig
    checkpoint: CheckpointConfig
    wandb: WandbConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        model, data = self.model, self.data
        text_for_images = isinstance(data, TextConfig) and isinstance(
            model, CNNConfig | TorchvisionModelConfig
        )
        images_for_text = isinstance(data, TorchvisionDataConfig) and isinstance(
            model, DecoderConfig
        )
        if text_for_images or images_for_text:
            raise InputError(
                "the model cannot read this data: model=gpt and model=llama go with data=text, "
                "model=cnn and model=torchvision with data=torchvision"
            )
        if not isinstance(data, Custom) and not data.path:
            raise InputError(
                "data.path is not set; add data.path=PATH, "
                "or try experiment=demo, which needs no data"
            )
        if self.checkpoint.keep_best and not self.eval.every:
            raise InputError("checkpoint.keep_best needs evaluation, and eval.every is 0")
        limit = model.context if isinstance(model, DecoderConfig) else None
        if isinstance(data, TextConfig) and limit and (data.context or 0) > limit:
            raise InputError(f"data.context={data.context} exceeds model.context={limit}")
        if isinstance(data, TextConfig) and not (type(self.context) is int and self.context > 0):
            raise InputError("data.context is not set; give the number of tokens in a sample")

    @property
    def context(self) -> int | None:
        """Tokens in a sample of text."""
        model = self.model
        settings = model.arguments if isinstance(model, Custom) else vars(model)
        return getattr(self.data, "context", None) or settings.get("context")


def require_divisor(key: str, value: int, of_key: str, of_value: int) -> None:
    if of_value % value:
        divisors = [n for n in range(1, min(of_value, 4096) + 1) if of_value % n == 0]
        raise InputError(
            f"{key}={value} does not divide {of_key}={of_value}; use {nearest(value, divisors)}"
        )


def nearest(value: int, choices: list[int]) -> str:
    return either(sorted(sorted(choices, key=lambda n: abs(n - value))[:3]))


def either(choices: list[Any]) -> str:
    *rest, last = map(str, choices)
    return f"{', '.join(rest)} or {last}" if rest else last
