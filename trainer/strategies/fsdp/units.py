"""Decides which modules FSDP gathers as one unit, when, and for how long."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard

from trainer.config.schema.strategy import FSDPConfig
from trainer.distributed.mesh import Mesh
from trainer.models.spec import experts_of, spec_of
from trainer.models.splits import parameter_uses
from trainer.strategies import StrategyInputs
from trainer.strategies.fsdp import experts
from trainer.strategies.fsdp.agreement import BlockAgreement
from trainer.strategies.unused import Usage


class Units:
    """The modules of this rank's stages that `fully_shard` is applied to."""

    def __init__(self, config: FSDPConfig, setup: StrategyInputs, mesh: Mesh) -> None:
        self.config = config
        self.setup = setup
        self.mesh = mesh
        # The units that stay gathered from a step's first pass to its last.
        self.kept_between_passes: list[Any] = []
        self.agreement: BlockAgreement | None = None

    def wrap(self, stages: list[Any], blocks: list[nn.Module], options: dict[str, Any]) -> None:
        """Makes units of the experts, the blocks, the embedding and the head, and then each stage.

        A block that FSDP cannot gather by itself is gathered with its stage.
        """
        setup = self.setup
        config = self.config
        uses = parameter_uses(setup.model)
        names = {module: name for name, module in setup.model.named_modules()}
        irregular = [block for block in blocks if names[block] in setup.weight_use.irregular]

        def is_untied(module: nn.Module) -> bool:
            return all(uses[weight] == 1 for weight in module.parameters())

        own_units = [block for block in blocks if block not in irregular and is_untied(block)]
        ends = self._ends()
        if not all(map(is_untied, itertools.chain(*ends))):
            ends = []
        stacks = [module for stage in stages for module in experts_of(setup.model, stage)]
        ranks = setup.dims.shards // config.ep
        placements = {w: experts.placement(w, ranks) for one in stacks for w in one.parameters()}
        options = options | {"shard_placement_fn": placements.get}
        # In a pipeline all stay gathered, or each would be gathered again for every micro-batch.
        reshard = config.pp == 1 and not config.keep_gathered
        # Under expert parallelism, a block's experts have another mesh than the rest of it.
        stacks = stacks if config.ep > 1 else []
        for stack in stacks:
            own_mesh: dict[str, Any] = options | {"mesh": self.mesh.expert_data}
            fully_shard(stack, reshard_after_forward=reshard, **own_mesh)
        for block in own_units:
            block.register_forward_hook(_clone_if_view)
            # The last block's backward pass follows at once.
            fully_shard(block, reshard_after_forward=reshard and block is not blocks[-1], **options)
            for stack in experts_of(setup.model, block) if stacks else ():
                _gather_with(block, stack)
            setup.step_timer.pause_in_hooks([block])
        for modules in ends:
            modules[-1].register_forward_hook(_clone_if_view)
            fully_shard(modules, reshard_after_forward=False, **options)
            setup.step_timer.pause_in_hooks(modules[:1])
        for stage in stages:
            _wrap_stage(stage, bool(irregular or setup.weight_use.conditional), options)
        # What lies outside the blocks is what the next pass needs first.
        self.kept_between_passes = [*stages, *(modules[0] for modules in ends)]
        if config.keep_gathered:
            self.kept_between_passes += [*stacks, *own_units]
        # Each stage is a root with streams of its own, so no prefetch may reach into another.
        for stage in stages if stacks else ():
            inside = set(stage.modules())
            held = [block for block in own_units if block in inside]
            _prefetch_explicitly([[one, *experts_of(setup.model, one)] for one in held])
        if setup.weight_use.unknown and config.pp == 1 and setup.world.size > 1:
            wrapped = {block: names[block] for block in own_units}
            self.agreement = BlockAgreement(stages[0], wrapped, setup.world)

    def _ends(self) -> list[list[nn.Module]]:
        """The modules before the blocks and those after them, if each run can be a unit.

        The head's gradient is then reduced beside the blocks' backward passes, and not after them.
        A user's own model or task may use those weights from anywhere.
        """
        model = self.setup.model
        spec = spec_of(model)
        plan = spec.plan
        if not (plan and spec.returns_head) or spec.decoder or "pp" in spec.obstacles:
            return []
        if self.setup.task.calls_the_model or self.config.pp > 1:
            return []
        return [[model.get_submodule(n) for n in names] for names in (plan.before, plan.after)]


def _wrap_stage(stage: Any, is_irregular: bool, options: dict[str, Any]) -> None:
    fully_shard(stage, **options)
    # Otherwise ranks whose samples reach different parameters would mix up their gradients.
    if hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        stage.set_reduce_scatter_unused_params(True)
    elif is_irregular:
        stage.register_forward_hook(_start_gradients_at_zero)


def watch_gathered(stages: list[Any], named: dict[str, Any], usage: Usage) -> None:
    """Has `usage` watch each parameter, and its gathered copy once a forward pass has made one."""
    names = {parameter: name for name, parameter in named.items()}
    # Under `zero_bubble`, torch accumulates the gradients by hand.
    watch = functools.partial(usage.watch, accumulated=False)
    for name, parameter in named.items():
        watch(name, parameter)

    def watch_new(waiting: set[Any], *_: Any) -> None:
        for one in [one for one in waiting if hasattr(one, "_unsharded_param")]:
            waiting.remove(one)
            watch(names[one.sharded_param], one.unsharded_param)

    for stage in stages:
        units = [module for module in stage.modules() if isinstance(module, FSDPModule)]
        waiting = {one for unit in units for one in _fsdp_parameters(unit)}
        stage.register_forward_hook(functools.partial(watch_new, waiting))


def _fsdp_parameters(unit: Any) -> list[Any]:
    group = unit._get_fsdp_state()._fsdp_param_group
    return group.fsdp_params if group else []


def _gather_with(block: nn.Module, unit: Any) -> None:
    """Moves the FSDP hooks of a `unit` inside `block` to the block.

    In its midst they would break the compiled graph, and gather again in a recomputation. They
    come first, so that this larger unit is reduced last, beside the next block's backward pass.
    """
    state = unit._get_fsdp_state()
    state._pre_forward_hook_handle.remove()
    state._post_forward_hook_handle.remove()
    block.register_forward_pre_hook(state._pre_forward, prepend=True, with_kwargs=True)
    block.register_forward_hook(state._post_forward)


def _prefetch_explicitly(blocks: list[list[Any]]) -> None:
    """Has each block, which comes with its experts, start the all-gathers of the next.

    FSDP counts on a host that runs ahead of its GPU, and under `ep` the host waits in each block.
    """
    for earlier, later in itertools.pairwise(blocks):
        earlier[0].set_modules_to_forward_prefetch(later)
        later[0].set_modules_to_backward_prefetch(earlier)


def _clone_if_view(module: nn.Module, arguments: Any, output: Any) -> Any:
    """A forward hook that clones a unit's output if it is a view.

    FSDP hooks a unit's output, and an in-place operation on a view would drop that hook.
    """
    return output.clone() if type(output) is Tensor and output._is_view() else output


def _start_gradients_at_zero(stage: nn.Module, *_: Any) -> None:
    """A forward hook that has a stage reduce what this rank has not used, as torch 2.11 cannot."""
    for one in _fsdp_parameters(stage) if torch.is_grad_enabled() else ():
        if (gathered := one.unsharded_param).requires_grad and gathered.grad is None:
            gathered.grad = torch.zeros_like(gathered)
