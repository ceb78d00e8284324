"""A node's place in one round, and how its ranks learn theirs."""

import os
import socket
from dataclasses import dataclass


@dataclass(frozen=True)
class NodeAssignment:
    """This node's place in one round of training."""

    ranks: int
    node: int
    nodes: int
    # The address and port of the round's TCPStore, which node 0 serves from its `listener`.
    address: str
    port: int
    listener: socket.socket | None = None

    def variables(self, local_rank: int) -> dict[str, str]:
        """The environment variables that torchrun would give this rank."""
        rank = self.node * self.ranks + local_rank
        size = self.nodes * self.ranks
        variables = {
            **{"RANK": rank, "LOCAL_RANK": local_rank, "GROUP_RANK": self.node, "ROLE_RANK": rank},
            **{"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": self.ranks, "ROLE_WORLD_SIZE": size},
            **{"GROUP_WORLD_SIZE": self.nodes, "ROLE_NAME": "trainer"},
            **{"MASTER_ADDR": self.address, "MASTER_PORT": self.port},
            **{"TORCHELASTIC_RESTART_COUNT": 0, "TORCHELASTIC_MAX_RESTARTS": 0},
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.getenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
        }
        if threads := os.getenv("OMP_NUM_THREADS"):  # The fork server may have had another.
            variables["OMP_NUM_THREADS"] = threads
        return {name: str(value) for name, value in variables.items()}
