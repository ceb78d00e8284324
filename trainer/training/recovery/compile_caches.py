"""Gives a node that joins the run what the node before it has compiled."""

import contextlib
import sys
import threading

import torch

from trainer.distributed.world import World
from trainer.training.supervision import Supervision


class CompileCaches:
    """Keeps a copy of this rank's compilation caches on the node that holds its snapshots."""

    def __init__(self, supervision: Supervision, world: World) -> None:
        self.memory = supervision.memory
        self._is_newcomer = supervision.proven and not supervision.has_trained
        self.world = world
        # The same local rank compiles for the same device index, which is in the caches' keys.
        self._name = f"compiled/{world.local_rank}"
        self._shared: object = None

    def share(self) -> None:
        """Sends the caches from a thread, if there is a new graph or a new holder."""
        dynamo = sys.modules.get("torch._dynamo.utils")
        graphs = dynamo.counters["stats"]["unique_graphs"] if dynamo else 0
        holder = self.memory.holder(self.world)
        if not graphs or holder is None or self._shared == (graphs, self.memory.servers[holder]):
            return
        self._shared = (graphs, self.memory.servers[holder])
        if saved := torch.compiler.save_cache_artifacts():
            artifacts, _ = saved
            threading.Thread(target=self._send, args=(holder, artifacts), daemon=True).start()

    def _send(self, holder: int, artifacts: bytes) -> None:
        with (
            contextlib.suppress(OSError),  # A newcomer would then compile for itself.
            self.memory.connect(holder, self.world) as client,
        ):
            client.put(self._name, artifacts)

    def fetch(self) -> None:
        """Fills a newcomer's caches. They hold code, so they come only in signed messages.

        A newcomer has the place of the node that it replaces, and so the same holder. The spare of
        a lone node was that holder itself.
        """
        if not (self._is_newcomer and self.memory.servers):
            return
        world = self.world
        node = (world.node + 1) % (world.size // world.local_size)
        with contextlib.suppress(OSError), self.memory.connect(node, world) as client:
            if artifacts := client.get(self._name):
                torch.compiler.load_cache_artifacts(artifacts)
