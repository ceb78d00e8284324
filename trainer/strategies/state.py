"""Maps what an engine holds on this rank to the names of the one state format, and back."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.checkpoint.format import GROUPS, MODEL, SECOND_COPY, optimizer_key
from trainer.checkpoint.saved import Saved
from trainer.checkpoint.shards import Pieces
from trainer.models.plan import plan_of


@dataclass(frozen=True)
class Share:
    """This rank's part of the parameter `name`."""

    name: str
    # The fp32 tensor that the optimizer updates. It may hold other parameters too.
    master: Tensor
    # Picks this parameter out of `master`, or out of optimizer state that is shaped like it.
    select: Callable[[Tensor], Pieces] = Pieces.whole
    # Another stage holds the same values, cut in other places.
    second_copy: bool = False

    def stored(self, saved: Saved | None = None) -> "Share":
        """With the name under which it is collected, or under which `saved` has it."""
        name = self.name + SECOND_COPY
        apart = self.second_copy and (not saved or MODEL + name in saved.tensors)
        return replace(self, name=name) if apart else self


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
        if model not in here and (plan := plan_of(model)):  # What no stage holds, all do.
            here |= set(model.modules()) - set(nn.ModuleList(plan.chain(model)).modules())
        self._settings = copy.deepcopy(self._in_groups()) if optimizer else {}
        self._owners = {n for n, m in model.named_modules(remove_duplicate=False) if m in here}

    @classmethod
    def of_whole(cls, model: nn.Module, optimizer: Optimizer | None) -> "State":
        return cls(model, model, optimizer, [Share(*item) for item in model.named_parameters()])

    def weights(self) -> dict[str, Pieces]:
        return _weights(self.shares)

    def collect(self) -> dict[str, Any]:
        shares = [share.stored() for share in self.shares]
        state = {MODEL + name: value for name, value in (_weights(shares) | self._rest()).items()}
        for share in shares:
            for key, value in self.optimizer.state.get(share.master, {}).items():
                per_weight = key != "step" and getattr(value, "shape", None) == share.master.shape
                state[optimizer_key(share.name, key)] = share.select(value) if per_weight else value
        for key, value in self._in_groups().items():
            if isinstance(value, Tensor) or value != self._settings.get(key):
                state[key] = value
        return state

    def restore(self, saved: Saved) -> None:
        shares, rest = [share.stored(saved) for share in self.shares], self._rest()
        wanted = {MODEL + name: value for name, value in (_weights(shares) | rest).items()}
        for share in shares:
            # The checkpoint says which state exists, so no optimizer needs a step to create it.
            for key in saved.optimizer_keys(share.name):
                wanted[optimizer_key(share.name, key)] = self._room_for(share, key, saved)
        for group in self.optimizer.param_groups if self.optimizer else []:
            for key in saved.optimizer_keys(group["kind"], GROUPS):
                full = f"{GROUPS}{group['kind']}.{key}"
                if full in saved.tensors:
                    shape, dtype = saved.tensors[full]
                    wanted[full] = group["params"][0].new_empty(shape, dtype=dtype)
                group[key] = saved.values.get(full, wanted.get(full))
        saved.read(wanted)
        # For what `state_dict` returns as a copy, such as a module's extra state.
        rest = {name: saved.values.get(MODEL + name, value) for name, value in rest.items()}
        if rest:
            self.model.load_state_dict(rest, strict=False)

    def _in_groups(self) -> dict[str, Any]:
        """Some optimizers keep counters beside their settings. What has changed is state."""
        return {
            f"{GROUPS}{group['kind']}.{key}": value
            for group in self.optimizer.param_groups
            for key, value in group.items()
            if key not in ("params", "lr") and isinstance(value, Tensor | int | float)
        }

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


def _weights(shares: list[Share]) -> dict[str, Pieces]:
    return {share.name: share.select(share.master) for share in shares}
