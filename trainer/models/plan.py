"""How a model may be split. One plan serves every engine, and the model's code knows of none."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from trainer.models import call
from trainer.models.copies import meta_copy
from trainer.utils.errors import InputError, suggest


@dataclass(frozen=True, kw_only=True)
class SplitPlan:
    """Names the modules by which a model is split for tensor and pipeline parallelism.

    A model gives it as its attribute `split_plan`. Tied weights are detected, and need no entry.
    """

    # The ModuleList or Sequential of repeated blocks.
    blocks: str
    # For pipelines: the forward pass is these modules, the blocks, then these, one into the next.
    before: Sequence[str] = ()
    after: Sequence[str] = ()
    # For tensor parallelism: linear layers of a block, split by outputs and by inputs.
    columns: Sequence[str] = ()
    rows: Sequence[str] = ()
    # Modules between a column and a row layer that treat each head alike, as a norm of queries.
    per_head: Sequence[str] = ()
    # What the tensor degree has to divide, so that no attention head is cut.
    heads: int | None = None
    # The nn.Embedding and the nn.Linear to split by vocabulary.
    embedding: str | None = None
    head: str | None = None
    # True if, outside its column layers' modules, a block treats each position of
    # [batch, position, ...] alone. That part is then split by position.
    sequence_parallel: bool = False

    def block_list(self, model: nn.Module) -> list[nn.Module]:
        """The model's repeated blocks, in order."""
        blocks = submodule(model, self.blocks, nn.ModuleList | nn.Sequential)
        return list(blocks)

    def chain(self, model: nn.Module) -> list[nn.Module]:
        """The modules that a pipeline runs, in order: `before`, the blocks, then `after`."""
        before = [submodule(model, name) for name in self.before]
        after = [submodule(model, name) for name in self.after]
        return [*before, *self.block_list(model), *after]

    def names_in(self, block: nn.Module, names: Sequence[str]) -> Sequence[str]:
        """Those of the plan's `names` that apply to `block`."""
        return names

    def takes_one_input(self, block: nn.Module, name: str) -> bool:
        """Whether the module around the layer `name` gathers its input once, for all columns."""
        return "." in name


@dataclass(frozen=True, kw_only=True)
class LibraryPlan(SplitPlan):
    """The plan of a `transformers` model, whose blocks may differ and run in a `Stage`."""

    # Columns and rows that take and give whole tensors.
    gathered: Sequence[str] = ()
    # Parameters with an entry for each head, of which a rank uses its own.
    sliced: Sequence[str] = ()
    # Layers of latent attention. Their last `rope_size` outputs go to all heads.
    latent: Sequence[str] = ()
    rope_size: int = 0
    # The modules without weights that every stage may need.
    everywhere: Sequence[str] = ()
    # The length of the tuple that a block returns, or 0 for a tensor.
    block_outputs: int = 0
    # Whether a probe has shown that what it leaves whole may stay whole.
    tried: bool = False

    def names_in(self, block: nn.Module, names: Sequence[str]) -> Sequence[str]:
        """Those of the plan's `names` that `block` has."""
        present = dict(block.named_modules()).keys() | dict(block.named_parameters())
        return [name for name in names if name in present]

    def takes_one_input(self, block: nn.Module, name: str) -> bool:
        """Only if its input goes to nothing but columns whose outputs stay cut."""
        path = name.rpartition(".")[0]
        parts = {*self.columns, *self.rows, *self.per_head} - {*self.gathered}
        children = block.get_submodule(path).named_children()
        holders = {f"{path}.{key}" for key, child in children if [*child.parameters()]}
        return bool(path) and holders <= parts


def submodule(parent: nn.Module, name: str, kind: Any = nn.Module) -> Any:
    """Looks up a module that a plan names, and refuses one that is missing or of another `kind`."""
    modules = dict(parent.named_modules(remove_duplicate=False))
    if not name or name not in modules:
        hint = suggest(name, filter(None, modules))
        raise InputError(f"split_plan: {type(parent).__name__} has no module {name!r}; {hint}")
    if not isinstance(modules[name], kind):
        raise InputError(f"split_plan: {name} is a {type(modules[name]).__name__}, not {kind}")
    return modules[name]


def check_chain(model: nn.Module, plan: SplitPlan, inputs: Any) -> None:
    """Refuses a model whose forward pass does more than run the plan's chain.

    Pipeline stages run the plan's modules in place of `forward`, so anything else would be lost.
    """
    covered = {p for module in plan.chain(model) for p in module.parameters()}
    for name, parameter in model.named_parameters():
        if parameter not in covered:
            raise InputError(f"split_plan: {name} is in none of before, blocks and after")
    calls: list[tuple[nn.Module, list[Any], Any]] = []

    def note_call(module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        calls.append((module, [*args, *kwargs.values()], output))

    try:
        copy_on_meta, meta_inputs = meta_copy(model, inputs)
        chain = plan.chain(copy_on_meta)
        for module in dict.fromkeys(chain):
            module.register_forward_hook(note_call, with_kwargs=True)
        result = call(copy_on_meta, meta_inputs)
    except Exception:  # Not every model runs on the meta device. `pitstop parity` can still tell.
        return
    outputs = [[out] for _, _, out in calls]
    next_inputs = [arguments for _, arguments, _ in calls[1:]] + [[result]]
    in_order = [module for module, _, _ in calls] == chain
    output_ids = [list(map(id, values)) for values in outputs]
    next_input_ids = [list(map(id, values)) for values in next_inputs]
    if not in_order or output_ids != next_input_ids:
        raise InputError(
            "split_plan: the model's forward pass does more than hand each module of before, "
            "blocks and after the output of the last; move the rest into those modules"
        )
