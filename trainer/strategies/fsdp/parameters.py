"""This rank's shards of the parameters as ordinary tensors, not DTensors.

The optimizer works on those: DTensor's dispatch is slow, and fused kernels refuse a mixture of
meshes. So the sums that complete a gradient, and its norm, are also made here.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from trainer.distributed.mesh import Mesh
from trainer.distributed.shards import Sharding
from trainer.distributed.world import World
from trainer.optim.update import squared_norm
from trainer.strategies.state import MasterWeight
from trainer.strategies.unused import Usage


@dataclass
class _LocalParameter:
    sharded: Any
    local: nn.Parameter
    # Whether it counts in the gradient norm, which it does if no lower rank holds the same values.
    counted: bool
    expert_parallel: bool


class LocalParameters:
    """The local shard of each FSDP parameter, as an `nn.Parameter` that shares its memory."""

    def __init__(
        self,
        named: dict[str, Any],
        mesh: Mesh,
        data_group: Any,
        world: World,
        partial: set[str],
        tied: set[str],
        expert_parallel_params: set[str],
    ) -> None:
        """Takes the sharded parameters by name, and the names of those with partial gradients.

        Those in `partial` see only some heads or positions, under tensor parallelism. Those in
        `tied` lie at both ends of the pipeline. Of the `expert_parallel_params`, a rank has only
        its own experts.
        """
        self.world = world
        self._shards: dict[str, _LocalParameter] = {}
        self.master_weights = []
        self.shardings: dict[str, Sharding] = {}
        self._ep = mesh.dims.ep
        place = mesh.dims.coordinates(world.rank)
        for name, sharded in named.items():
            sharding = self._sharding(sharded, name in expert_parallel_params)
            self.shardings[name] = sharding
            shard = sharding.shard(mesh.dims, world.rank)
            tp_sharded = any(axis == "tp" for _, axis in sharding.cuts)
            local = nn.Parameter(local_tensor(sharded).detach(), sharded.requires_grad)
            # The mesh axes along which other ranks hold the same values.
            replicated_on = ["replica"] if sharded.ndim else ["replica", "shard"]
            if not tp_sharded:
                replicated_on.append("tp")
            if name in tied:
                replicated_on.append("pp")
            counted = not any(place[axis] for axis in replicated_on)
            self._shards[name] = _LocalParameter(
                sharded, local, counted, name in expert_parallel_params
            )
            self.master_weights.append(MasterWeight(name, local, shard.holding))
        self.named = {name: shard.local for name, shard in self._shards.items()}
        self._trainable = [shard for shard in self._shards.values() if shard.local.requires_grad]
        partial_over_tp = {
            name for name in partial & named.keys() if not self._on_tp_mesh(named[name])
        }
        scalars = {name for name, parameter in named.items() if not parameter.ndim}
        self._data_ranks = mesh.dims.dp * mesh.dims.cp
        reductions = [
            (scalars, data_group),
            (partial_over_tp, mesh.tp.get_group() if partial_over_tp else None),
            (tied, mesh.pipeline_ends() if tied else None),
        ]
        # The parameters whose gradients FSDP leaves partial, each with the group to sum them over.
        self._reductions = []
        for names, group in reductions:
            parameters = [
                p for n, p in sorted(self.named.items()) if n in names and p.requires_grad
            ]
            if parameters:
                self._reductions.append((parameters, group))

    def _sharding(self, sharded: Any, expert_parallel: bool) -> Sharding:
        shape = tuple(sharded.shape)
        if not shape:
            return Sharding(shape)
        innermost: Any = sharded.placements[-1] if isinstance(sharded, DTensor) else Shard(0)
        if expert_parallel:
            whole = (shape[0] * self._ep, *shape[1:])
            return Sharding(whole, ((0, "ep"), (innermost.dim, "expert_shard")))
        if not self._on_tp_mesh(sharded):
            return Sharding(shape, ((innermost.dim, "shard"),))
        by_tp = [(innermost.dim, "tp")] if innermost.is_shard() else []
        return Sharding(shape, (*by_tp, (0, "shard")))

    @staticmethod
    def _on_tp_mesh(sharded: Any) -> bool:
        """Whether it is a DTensor on the tensor-parallel mesh, sharded there or not.

        Either way, DTensor sums its gradient.
        """
        return isinstance(sharded, DTensor) and "tp" in (sharded.device_mesh.mesh_dim_names or ())

    def rebind(self) -> None:
        """Points each local parameter at its shard's present memory.

        FSDP may move a shard once, when it first runs, to pad or to pin it.
        """
        for shard in self._shards.values():
            shard.local.data = local_tensor(shard.sharded)

    def take_gradients(self) -> None:
        """Moves the gradients to the local parameters, and sums the partial ones."""
        for shard in self._trainable:
            gradient = shard.sharded.grad
            shard.sharded.grad = None
            local_gradient = (
                torch.zeros_like(shard.local) if gradient is None else local_tensor(gradient)
            )
            if not local_gradient.ndim:  # FSDP averages the others, and this one is summed below.
                local_gradient = local_gradient / self._data_ranks
            if shard.expert_parallel:  # Summed over all ranks' tokens, averaged over fewer.
                local_gradient /= self._ep
            shard.local.grad = local_gradient
        for parameters, group in self._reductions:
            partials: Any = [parameter.grad for parameter in parameters]
            flat = torch.cat([partial.flatten() for partial in partials]).to(self.world.device)
            if flat.numel():
                dist.all_reduce(flat, group=group)
            for partial, summed in zip(
                partials, flat.split([p.numel() for p in partials]), strict=True
            ):
                partial.copy_(summed.view_as(partial))

    def used_gradients(self, usage: Usage | None) -> tuple[list[Tensor], Tensor]:
        """Drops the gradients of what no rank has used, and returns the others with their norm.

        That is the norm over all stages and shards. `clip_grad_norm_` would see only this stage.
        """
        counted: Any = [shard.local.grad for shard in self._trainable if shard.counted]
        squares = squared_norm(counted, counted[0].device if counted else self.world.device)
        sums = squares.to(self.world.device)[None]
        sums = self.world.all_reduce_sum(torch.cat([sums, usage.flags()]) if usage else sums)
        if usage:
            trainable = {name for name, parameter in self.named.items() if parameter.requires_grad}
            for name in usage.unused(trainable - usage.in_step, sums[1:]):
                self.named[name].grad = None
        return [p.grad for p in self.named.values() if p.grad is not None], sums[0].sqrt()


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's part of `tensor`, which may be a DTensor."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor
