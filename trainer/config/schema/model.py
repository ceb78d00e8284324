"""The section `model`."""

import math
import re
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from trainer.config.schema.custom import Custom
from trainer.config.schema.fields import option
from trainer.utils.errors import InputError, require_divisor


@dataclass
class DecoderConfig:
    """The keys that the built-in GPT and Llama decoders share."""

    layers: int = option(4, "Transformer blocks.", at_least=1, at_most=10_000)
    heads: int = option(4, "Attention heads.", at_least=1)
    width: int = option(128, "Size of the residual stream.", at_least=1, at_most=2**20)
    context: int = option(64, "Tokens in a sample.", at_least=1)
    hidden: int | None = option(
        None,
        "Width inside the MLP; null is 4 (gpt) or about 8/3 (llama) times `model.width`.",
        at_least=1,
    )
    vocab_size: int | None = option(
        None, "The vocabulary's size; null takes it from the data.", at_least=1
    )
    dropout: float = option(0.0, "Dropout probability.", at_least=0, below=1)
    bias: bool = option(False, "Biases in linear layers and layer norms.")
    tie: bool = option(True, "The output head shares the token embedding's weights.")

    def __post_init__(self) -> None:
        require_divisor("model.heads", self.heads, "model.width", self.width)

    @property
    def head_dim(self) -> int:
        """The size of one attention head."""
        return self.width // self.heads

    @property
    def mlp_width(self) -> int:
        """The width inside the MLP: `hidden`, or else four times `width`."""
        return self.hidden or 4 * self.width


@dataclass
class GPTConfig(DecoderConfig):
    """The keys of `model=gpt`: a decoder in the style of GPT-2."""

    name: ClassVar[str] = "gpt"


@dataclass
class LlamaConfig(DecoderConfig):
    """The keys of `model=llama`: a decoder in the style of Llama."""

    name: ClassVar[str] = "llama"
    kv_heads: int | None = option(None, "Key/value heads; null is `model.heads`.", at_least=1)
    head_size: int | None = option(
        None, "The size of an attention head; null is `model.width` over `model.heads`.", at_least=2
    )
    qk_norm: bool = option(False, "An RMS norm of each head's queries and keys, as in Qwen3.")
    rope_theta: float = option(10000.0, "Base of the rotary frequencies.", above=0)
    experts: int | None = option(
        None, "Makes each MLP a mixture of so many, each `model.hidden` wide.", at_least=2
    )
    active_experts: int | None = option(
        None, "How many experts each token goes to; null is 2.", at_least=1
    )
    balance_rate: float | None = option(
        None,
        "How far each step moves a router's scores towards an even load; null is 0.01, 0 is off.",
        at_least=0,
    )

    def __post_init__(self) -> None:
        if not self.head_size:
            super().__post_init__()
        self._check_experts()
        require_divisor("model.kv_heads", self.kv_heads or self.heads, "model.heads", self.heads)
        if self.head_dim % 2:
            size = f"model.width={self.width} over model.heads={self.heads}"
            size = f"model.head_size={self.head_size}" if self.head_size else size
            raise InputError(f"{size} is odd; rotary embeddings need an even head size")

    @property
    def head_dim(self) -> int:
        """The size of one attention head: `head_size`, or else a head's part of `width`."""
        return self.head_size or super().head_dim

    def _check_experts(self) -> None:
        for key in ("active_experts", "balance_rate"):
            if getattr(self, key) is not None and not self.experts:
                raise InputError(f"model.{key} has no effect without model.experts")
        if self.experts and self.experts_per_token > self.experts:
            raise InputError(
                f"model.active_experts={self.active_experts} exceeds model.experts={self.experts}"
            )
        if self.experts and self.bias:
            raise InputError("the experts have no biases; use model.bias=false")

    @property
    def experts_per_token(self) -> int:
        """How many experts each token goes to, if the model has any."""
        return self.active_experts or 2

    @property
    def mlp_width(self) -> int:
        """The width inside the MLP: `hidden`, or 8/3 of `width` rounded up to a multiple of 32."""
        return self.hidden or 32 * math.ceil(8 * self.width / (3 * 32))


@dataclass
class CNNConfig:
    """The keys of `model=cnn`: a small convolutional classifier."""

    name: ClassVar[str] = "cnn"
    channels: list[int] = option([32, 64], "Output channels of each 3x3 convolution.", at_least=1)
    hidden: int = option(128, "Width of the hidden linear layer.", at_least=1)
    dropout: float = option(0.0, "Dropout probability.", at_least=0, below=1)
    classes: int | None = option(
        None, "The number of classes; null takes it from the data.", at_least=1
    )


@dataclass
class TorchvisionModelConfig:
    """The keys of `model=torchvision`: one of torchvision's classifiers."""

    name: ClassVar[str] = "torchvision"
    arch: str = option("resnet18", "Any classifier in `torchvision.models`.")
    classes: int | None = option(
        None, "The number of classes; null takes it from the data.", at_least=1
    )
    options: dict[str, Any] = option({}, "More arguments for the model's constructor.")


@dataclass
class HFModelConfig:
    """The keys of `model=hf`: a Hugging Face model, with or without LoRA."""

    name: ClassVar[str] = "hf"
    path: str = option("", "A Hugging Face model, by name or folder. Required.")
    auto_class: str | None = option(
        None,
        "The class that builds it, such as `AutoModelForSequenceClassification`; null is "
        "the one that it was saved with.",
    )
    revision: str | None = option(None, "A branch, tag or commit on the hub.")
    pretrained: bool = option(True, "Load the model's weights; false takes only its architecture.")
    context: int = option(1024, "Tokens in a sample.", at_least=1)
    dropout: float | None = option(
        None, "Dropout probability; null keeps the model's own.", at_least=0, below=1
    )
    dropout_keys: str | None = option(
        None,
        "A regular expression for the keys of `config.json` that `model.dropout` sets, such as "
        "`text_config.*dropout`; null is all but LayerDrop and stochastic depth.",
    )
    options: dict[str, Any] = option({}, "Changes to the model's `config.json`.")
    lora_rank: int = option(0, "Above 0, train only LoRA adapters of this rank.", at_least=0)
    lora_alpha: float | None = option(
        None, "LoRA's alpha; null is twice `model.lora_rank`.", above=0
    )
    lora_dropout: float = option(
        0.0, "Dropout probability on the adapters' inputs.", at_least=0, below=1
    )
    lora_targets: list[str] = option(
        [], "The linear layers that get adapters, such as `q_proj`; empty is all of them."
    )
    lora_experts: bool | None = option(
        None, "Whether a mixture's stacked experts count as linear layers for LoRA; null is true."
    )
    quantize: Literal["nf4"] | None = option(
        None, "`nf4` holds the frozen matrices under LoRA in 4 bits."
    )

    def __post_init__(self) -> None:
        try:
            re.compile(self.dropout_keys or "")
        except re.error as error:
            raise InputError(f"model.dropout_keys is no regular expression: {error}") from None
        if self.quantize and not self.lora_rank:
            raise InputError("model.quantize freezes what it rounds, so it needs model.lora_rank")

    @property
    def lora_scale(self) -> float:
        """The factor on an adapter's output, which is alpha over the rank."""
        return self.lora_alpha / self.lora_rank if self.lora_alpha else 2.0


ModelConfig = GPTConfig | LlamaConfig | HFModelConfig | CNNConfig | TorchvisionModelConfig | Custom
