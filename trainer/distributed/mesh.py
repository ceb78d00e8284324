"""Builds torch's `DeviceMesh` for the grid that a `ParallelDims` describes."""

from typing import Any

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from trainer.distributed.groups import split_world
from trainer.distributed.parallel_dims import ParallelDims


class Mesh:
    """This rank's sub-mesh along each axis. All ranks build it together."""

    def __init__(self, dims: ParallelDims, device_type: str) -> None:
        self.dims = dims
        grid = _grid(device_type, dims.mesh_shape, "shard")
        # Each of these three is None if its axis has size 1.
        self.pp: Any = grid["pp"] if dims.pp > 1 else None
        self.tp: Any = grid["tp"] if dims.tp > 1 else None
        self.replica_group = grid.get_group("replica") if dims.replicas > 1 else None
        self.shard = grid["shard"]
        self.data: DeviceMesh = grid["replica", "shard"] if dims.replicas > 1 else self.shard
        self.context_group = split_world(dims.context_groups()) if dims.cp > 1 else None
        # The group over which the experts are split, and the mesh that shards a rank's own.
        self.expert_group = None
        self.expert_data = self.data
        if dims.ep > 1:
            sizes = (dims.pp, dims.replicas, dims.shards // dims.ep, dims.ep, dims.tp)
            names = ("pp", "replica", "expert_shard", "ep", "tp")
            experts = _grid(device_type, dict(zip(names, sizes, strict=True)), "expert_shard")
            self.expert_group = experts["ep"].get_group()
            self.expert_data = experts[names[1:3] if dims.replicas > 1 else "expert_shard"]

    def data_group(self) -> Any:
        """Returns the group of the ranks that hold the same layers and see other samples."""
        if self.data is self.shard:
            return self.shard.get_group()
        return split_world(self.dims.groups("replica", "shard"))

    def stage_group(self) -> Any:
        """Returns the group of all ranks that run the same layers."""
        return split_world(self.dims.groups("replica", "shard", "tp"))

    def pipeline_ends(self) -> Any:
        """Returns the process group of the first and the last rank of this rank's pipeline."""
        return split_world(self.dims.pipeline_ends())


def _grid(device_type: str, shape: dict[str, int], sharded: str) -> DeviceMesh:
    """A mesh without the axes of size 1, but for the `sharded` one, which FSDP needs.

    Under NCCL, each axis is a split of the world's communicator, at every restart.
    """
    axes = {name: size for name, size in shape.items() if size > 1 or name == sharded}
    return init_device_mesh(device_type, tuple(axes.values()), mesh_dim_names=tuple(axes))
