"""Maps what an engine holds on this rank to the names of the one state format, and back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.checkpoint.format import MODEL, Saved, optimizer_key
from trainer.checkpoint.shards import Pieces


@dataclass(frozen=True)
class Share:
    """This rank's part of the parameter `name`."""

    name: str
    # The fp32 tensor that the optimizer updates. It may hold other parameters too.
    master: Tensor
    # Picks this parameter out of `master`, or out of optimizer state that is shaped like it.
    select: Callable[[Tensor], Pieces] = Pieces.whole


class State:
    def __init__(
        self,
        model: nn.Module,
        held: nn.Module,
        optimizer: Any,
        shares: list[Share],
    ) -> None:
        """`held` contains the modules of the plain `model` that run on this rank."""
        self.model, self.optimizer, self.shares = model, optimizer, shares
        here = set(held.modules())
        self._owners = {n for n, m in model.named_modules(remove_duplicate=False) if m in here}

    @classmethod
    def of_whole(cls, model: nn.Module, optimizer: Optimizer | None) -> "State":
        return cls(model, model, optimizer, [Share(*item) for item in model.named_parameters()])

    def weights(self) -> dict[str, Pieces]:
        return {share.name: share.select(share.master) for share in self.shares}

    def collect(self) -> dict[str, Any]:
        state = {MODEL + name: value for name, value in (self.weights() | self._rest()).items()}
        for share in self.shares:
            for key, value in self.optimizer.state.get(share.master, {}).items():
                per_weight = key != "step" and getattr(value, "shape", None) == share.master.shape
                state[optimizer_key(share.name, key)] = share.select(value) if per_weight else value
        return state

    def restore(self, saved: Saved) -> None:
        rest = self._rest()
        wanted = {MODEL + name: value for name, value in (self.weights() | rest).items()}
        for share in self.shares:
            # The checkpoint says which state exists, so no optimizer needs a step to create it.
            for key in saved.optimizer_keys(share.name):
                wanted[optimizer_key(share.name, key)] = self._room_for(share, key, saved)
        saved.read(wanted)
        # For what `state_dict` returns as a copy, such as a module's extra state.
        rest = {name: saved.values.get(MODEL + name, value) for name, value in rest.items()}
        if rest:
            self.model.load_state_dict(rest, strict=False)

    def _rest(self) -> dict[str, Any]:
        """Buffers and extra state."""
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        return {
            name: value
            for name, value in self.model.state_dict().items()
            if name not in parameters and name.rpartition(".")[0] in self._owners
        }

    def _room_for(self, share: Share, key: str, saved: Saved) -> Any:
        state, full = self.optimizer.state[share.master], optimizer_key(share.name, key)
        if full in saved.values:
            state[key] = saved.values[full]
            return None
        shape, dtype = saved.tensors[full]
        if key != "step" and shape == saved.tensors[MODEL + share.name][0]:
            if key not in state:
                state[key] = torch.zeros_like(share.master, dtype=dtype)
            return share.select(state[key])
        # torch's optimizers count on the host, unless their kernels read the count.
        defaults = self.optimizer.defaults
        on_device = len(shape) > 0 or defaults.get("fused") or defaults.get("capturable")
        device = share.master.device if on_device else None
        return state.setdefault(key, torch.empty(shape, dtype=dtype, device=device))
