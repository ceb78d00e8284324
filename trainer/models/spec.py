"""`ModelSpec`: all that the rest of Pitstop knows of a model, beside its modules."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from trainer.models.architectures import depends_on_length, facts_of, is_causal_by_class
from trainer.models.plan import LibraryPlan, SplitPlan

_ATTRIBUTE = "_pitstop_spec"


@dataclass(frozen=True)
class Base:
    """The frozen weights under LoRA. They come from the model's files, and no state holds them."""

    names: frozenset[str]
    # Of the model's config and tensors, however those are divided among files.
    digest: str
    # `model.path`, for messages.
    path: str

    def record(self) -> dict[str, str]:
        """What a saved state keeps in place of the weights."""
        return {"digest": self.digest, "path": self.path}


@dataclass
class ModelSpec:
    """Describes a model. Modules go by their names, so that it holds for a copy of the model too.

    The defaults promise nothing: such a model can be replicated and sharded, on padded samples.
    """

    # The blocks and the chain around them, for pipelines and tensor parallelism.
    plan: SplitPlan | None = None
    # For each degree of parallelism that the model is known not to take: why.
    obstacles: dict[str, str] = field(default_factory=dict)
    # The blocks that `train.blocks` has named.
    blocks: list[str] = field(default_factory=list)
    # The setting by which each pass skips some blocks at random.
    layerdrop: str | None = None
    # The layer that turns each position into logits by itself, and whether the model returns its
    # output as it is.
    head: str | None = None
    returns_head: bool = False
    # A transformer's layers and width, from which it is sized without a trace.
    shape: tuple[int, int] | None = None

    # The modules that keep documents apart, given the keyword `boundaries`. The model is "".
    boundary_takers: list[str] = field(default_factory=list)
    # Of the attention that those reach.
    heads: int = 0
    attention_dropout: bool = False
    head_size: int | None = None
    # Whether it is known to be causal, and whether a sequence's length changes its result.
    causal: bool = False
    depends_on_length: bool = False

    # The modules that stack their experts as `Experts` does, and how many each token goes to.
    experts: list[str] = field(default_factory=list)
    active_experts: int = 0
    # Whether its loss has a term of its own, such as a router's balance loss. Unless it has
    # `label_names`, it returns that in `Penalised`.
    has_penalty: bool = False

    # The arguments with which it returns its own loss, and whether it shifts its labels itself.
    label_names: list[str] = field(default_factory=list)
    decoder_only: bool = False
    # Whether it is a user's module around such a decoder.
    wraps_decoder: bool = False
    # The text decoder of a model that also has towers, which only samples with images or sound use.
    decoder: str | None = None

    # Where parameters on the meta device get their values; see `trainer.models.initial`.
    initial_values: Callable[[str, Tensor, torch.Generator], None] | None = None
    stored_rows: Callable[[str, int, int], Tensor | None] | None = None
    base: Base | None = None
    # The linear layers in its blocks that a pass does not call, though it may read their weights.
    uncalled: frozenset[str] = frozenset()
    # Those of the base's weights that train in 4 bits; see `trainer.models.nf4`.
    quantised: frozenset[str] = frozenset()
    # The parameters that a pretrained model's files lack.
    new_weights: list[str] = field(default_factory=list)

    # Whether its code is the user's, which may do anything and so is tried before training.
    users_code: bool = False
    # Why a new run must not train it. Its checkpoints can still be scored and exported.
    refusal: str | None = None

    @property
    def is_chain(self) -> bool:
        """Whether its plan stands for the whole of its forward pass."""
        return bool(self.plan) and not isinstance(self.plan, LibraryPlan)

    @property
    def takes_boundaries(self) -> bool:
        """Whether it takes documents as one flat sequence."""
        return bool(self.boundary_takers)

    @property
    def base_names(self) -> frozenset[str]:
        """The names of the parameters that are not saved."""
        return self.base.names if self.base else frozenset()


def declare(model: nn.Module, spec: ModelSpec) -> None:
    """Gives `model` its spec, which a copy of it then has too."""
    vars(model)[_ATTRIBUTE] = spec


def spec_of(model: nn.Module) -> ModelSpec:
    """The spec that the model has been given, or for a user's model what its attributes say."""
    if spec := vars(model).get(_ATTRIBUTE):
        return spec
    plan = getattr(model, "split_plan", None)
    settings: Any = getattr(model, "config", None)
    return ModelSpec(
        plan=plan if isinstance(plan, SplitPlan) else None,
        causal=is_causal_by_class(model),
        depends_on_length=hasattr(settings, "get_text_config") and depends_on_length(settings),
        initial_values=getattr(model, "initial_values", None),
        users_code=True,
        refusal=_why_not_lightning(model),
        **facts_of(model),
    )


def _why_not_lightning(model: nn.Module) -> str | None:
    if not any(kind.__name__ == "LightningModule" for kind in type(model).__mro__):
        return None
    return (
        f"{type(model).__name__} is a LightningModule, whose training_step and "
        "configure_optimizers Pitstop does not call. Give it the nn.Module inside, with the loss "
        "as task and the optimizer in the config, or run your script under pitstop exec"
    )


def experts_of(model: nn.Module, within: nn.Module | None = None) -> list[Any]:
    """The model's modules of experts, or those of them that lie `within` a block or a stage."""
    stacks = [model.get_submodule(name) for name in spec_of(model).experts]
    held = set((model if within is None else within).modules()) if stacks else set()
    return [stack for stack in stacks if stack in held]
