"""Maps what an engine holds on this rank to the keys of the checkpoint format, and back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.checkpoint.format import BASE, GROUPS, MODEL, RESIZED, SECOND_COPY, optimizer_key
from trainer.checkpoint.saved import SavedState
from trainer.distributed.shards import LocalShards
from trainer.models.spec import spec_of
from trainer.optim.optimizer import KIND
from trainer.optim.state import OptimizerState
from trainer.utils.errors import InputError
from trainer.utils.nested import Flat

# In place of a name, for the optimizer's state that belongs to no parameter.
_NO_PARAMETER = ""
_ONE_COUNT = (
    "and ZeRO keeps one count of steps for its whole group; give it a group of its own with "
    "param_groups.NAME.lr_scale=1, or use strategy=fsdp"
)


@dataclass(frozen=True)
class MasterWeight:
    """This rank's part of the parameter `name`."""

    name: str
    # The fp32 tensor that the optimizer updates. It may hold other parameters too.
    master: Tensor
    # Picks this parameter out of `master`, or out of optimizer state that is shaped like it.
    select: Callable[[Tensor], LocalShards] = LocalShards.whole
    # Whether another stage holds the same tied values, sharded at other boundaries.
    second_copy: bool = False

    def stored(self, saved: SavedState | None = None) -> "MasterWeight":
        """This weight under the name that a checkpoint gives it, or that `saved` has for it."""
        name = self.name + SECOND_COPY
        stored_separately = self.second_copy and (not saved or MODEL + name in saved.tensors)
        return replace(self, name=name) if stored_separately else self


class StateMapper:
    """Collects and restores this rank's weights, buffers and optimizer state by checkpoint key."""

    def __init__(
        self,
        model: nn.Module,
        held: nn.Module,
        optimizer: Any,
        master_weights: list[MasterWeight],
        shares_masters: bool = False,
    ) -> None:
        """`held` contains the modules of the unwrapped `model` that run on this rank."""
        self._shares_masters = shares_masters
        self.model = model
        self.optimizer = optimizer
        self.master_weights = master_weights
        omitted = spec_of(model).base_names
        self._saved_weights = [weight for weight in master_weights if weight.name not in omitted]
        local_modules = set(held.modules())
        if model not in local_modules and (plan := spec_of(model).plan):
            # A module that belongs to no pipeline stage is held by every rank.
            local_modules |= set(model.modules()) - set(nn.ModuleList(plan.chain(model)).modules())
        if optimizer:  # Without one, it can only restore weights.
            self._optimizer_state = OptimizerState(optimizer)
        self._buffer_shapes = {name: buffer.shape for name, buffer in model.named_buffers()}
        # Under ZeRO, weights share a master and with it one count of steps. These are the counts
        # that were loaded, 0 for a weight without state, and the weights that no step uses.
        self._loaded_counts: dict[str, Any] = {}
        self._idle: set[str] = set()
        self.awaits_usage = True
        self._owners = {
            n for n, m in model.named_modules(remove_duplicate=False) if m in local_modules
        }

    @classmethod
    def of_whole(cls, model: nn.Module, optimizer: Optimizer | None) -> "StateMapper":
        """A mapper for a rank that holds the whole model, unsharded."""
        weights = [MasterWeight(name, parameter) for name, parameter in model.named_parameters()]
        return cls(model, model, optimizer, weights)

    def weights(self) -> dict[str, LocalShards]:
        """This rank's shards of each parameter, by name, as views of the live memory."""
        return {weight.name: weight.select(weight.master) for weight in self.master_weights}

    def per_weight_state(self, weight: MasterWeight) -> dict[str, Tensor]:
        """The optimizer's tensors that have a value for each element of this weight's master."""
        state = self._optimizer_state.of(weight.master)
        return {key: value for key, value in state.items() if _has_shape_of(weight, key, value)}

    def set_idle(self, names: set[str]) -> None:
        """Names the weights that no step uses, and refuses any other that lags its master."""
        self._idle = names
        self.awaits_usage = False
        counts = self._loaded_counts
        for weights in _by_master(self._saved_weights) if counts else ():
            steps = {w.name: 1 if counts[w.name] is None else counts[w.name] for w in weights}
            most = max(steps.values())
            for name in sorted(steps.keys() - names):
                if steps[name] < most:
                    past = "was frozen or unused for some steps"
                    past = past if steps[name] else "has not been trained before"
                    raise InputError(f"{name} {past}, {_ONE_COUNT}")

    def without_state(self) -> set[str]:
        """The weights that have no optimizer state of their own, though their master has."""
        counts = self._loaded_counts
        return {
            name
            for name in (counts if self.awaits_usage else self._idle)
            if counts.get(name, 0) == 0
        }

    def collect(self) -> dict[str, Any]:
        """This rank's state by checkpoint key. Its tensors are the live ones, not copies."""
        master_weights = [weight.stored() for weight in self._saved_weights]
        state = _model_state(master_weights, self._buffers_and_extra_state())
        for name, buffer in self.model.named_buffers():
            if MODEL + name in state and buffer.shape != self._buffer_shapes.get(name):
                state[RESIZED + name] = True
        if base := spec_of(self.model).base:
            state[BASE] = base.record()
        for weight, live in zip(master_weights, self._saved_weights, strict=True):
            own = self._optimizer_state.of(weight.master)
            if live.name in self._idle:
                count = self._loaded_counts.get(live.name, 0)
                own = own if count is None else own | {"step": count} if count else {}
            for key, value in own.items():
                per_weight = _has_shape_of(weight, key, value)
                state[optimizer_key(weight.name, key)] = (
                    weight.select(value) if per_weight else value
                )
        for (kind, key), value in self._optimizer_state.in_groups().items():
            state[f"{GROUPS}{kind}.{key}"] = value
        for key, value in self._optimizer_state.shared().items():
            state[optimizer_key(_NO_PARAMETER, key)] = value
        return state

    def restore(self, saved: SavedState) -> None:
        """Reads `saved` into the weights, the buffers and, if there is one, the optimizer."""
        self._resize_buffers(saved)
        master_weights = [weight.stored(saved) for weight in self._saved_weights]
        others = self._buffers_and_extra_state()
        destinations = _model_state(master_weights, others)
        if self.optimizer:
            destinations |= self._allocate_optimizer_state(master_weights, saved)
        saved.read(destinations)
        if self._shares_masters:
            self._keep_counts(master_weights, saved, saved.values | destinations)
        # For what `state_dict` returns as a copy, such as a module's extra state.
        others = {name: saved.values.get(MODEL + name, value) for name, value in others.items()}
        if others:
            self.model.load_state_dict(others, strict=False)

    def _keep_counts(self, weights: list[MasterWeight], saved: SavedState, state: Flat) -> None:
        """Notes each weight's own count of steps, and gives a shared master the greatest."""
        self.awaits_usage = True
        counts = self._loaded_counts = {}
        for weight, live in zip(weights, self._saved_weights, strict=True):
            count = state.get(optimizer_key(weight.name, "step"))
            count = count.to("cpu", copy=True) if isinstance(count, Tensor) else count
            counts[live.name] = count if saved.optimizer_keys(weight.name) else 0
        for some in _by_master(self._saved_weights):
            own = self._optimizer_state.of(some[0].master)
            most = max(counts[weight.name] or 0 for weight in some)
            if most and "step" in own:
                step = own["step"].fill_(most) if isinstance(own["step"], Tensor) else most
                self._optimizer_state.put(some[0].master, own | {"step": step})

    def _resize_buffers(self, saved: SavedState) -> None:
        """Gives each buffer the shape that it has in `saved`, and registers any that is missing."""
        live = dict(self.model.named_buffers())
        marked = {key.removeprefix(RESIZED) for key in saved.values if key.startswith(RESIZED)}
        for name in marked | live.keys():
            owner, _, leaf = name.rpartition(".")
            shape, dtype = saved.tensors.get(MODEL + name, (None, None))
            if shape is not None and (name not in live or live[name].shape != shape):
                device = live[name].device if name in live else self.master_weights[0].master.device
                resized = torch.empty(shape, dtype=dtype, device=device)
                self.model.get_submodule(owner).register_buffer(leaf, resized)

    def _allocate_optimizer_state(self, weights: list[MasterWeight], saved: SavedState) -> Flat:
        """Gives the optimizer the state that `saved` has, and returns the tensors to fill.

        The checkpoint says which state exists, so no optimizer needs a step to create it.
        """
        optimizer_state = self._optimizer_state
        destinations: Flat = {}
        states: dict[Tensor, Flat] = {}
        for weight in weights:
            for key in saved.optimizer_keys(weight.name):
                state = states.setdefault(weight.master, {})
                if key == "step" and key in state:  # Read apart, to be compared with the first.
                    own = self._state_destination(weight, key, saved, None)
                    destinations[optimizer_key(weight.name, key)] = own
                    continue
                if key not in state:
                    live = optimizer_state.of(weight.master).get(key)
                    state[key] = self._state_destination(weight, key, saved, live)
                per_weight = _is_per_weight(weight, key, saved)
                destination = weight.select(state[key]) if per_weight else state[key]
                destinations[optimizer_key(weight.name, key)] = destination
        for weight in weights:
            if weight.master not in states:  # After a rollback, it may have been used since.
                optimizer_state.forget(weight.master)
        for master, state in states.items():
            optimizer_state.put(master, state)

        def destination_for(full_key: str) -> Any:
            if full_key in saved.tensors:
                shape, dtype = saved.tensors[full_key]
                destinations[full_key] = torch.empty(
                    shape, dtype=dtype, device=weights[0].master.device
                )
            return saved.values.get(full_key, destinations.get(full_key))

        optimizer_state.put_in_groups(
            {
                (group[KIND], key): destination_for(f"{GROUPS}{group[KIND]}.{key}")
                for group in self.optimizer.param_groups
                for key in saved.optimizer_keys(group[KIND], GROUPS)
            }
        )
        keys = saved.optimizer_keys(_NO_PARAMETER)
        optimizer_state.put_shared(
            {key: destination_for(optimizer_key(_NO_PARAMETER, key)) for key in keys}
        )
        return destinations

    def _buffers_and_extra_state(self) -> dict[str, Any]:
        """The buffers and extra state of the modules on this rank."""
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        return {
            name: value
            for name, value in self.model.state_dict().items()
            if name not in parameters and name.rpartition(".")[0] in self._owners
        }

    def _state_destination(
        self, weight: MasterWeight, key: str, saved: SavedState, live: Any
    ) -> Any:
        """The stored value, or a tensor for it: the `live` one if that fits."""
        full_key = optimizer_key(weight.name, key)
        if full_key in saved.values:
            return saved.values[full_key]
        shape, dtype = saved.tensors[full_key]
        per_weight = _is_per_weight(weight, key, saved)
        if isinstance(live, Tensor) and live.shape == (
            weight.master.shape if per_weight else shape
        ):
            return live
        if per_weight:
            return torch.zeros_like(weight.master, dtype=dtype)
        # torch's optimizers count on the host, unless their kernels read the count.
        defaults = self.optimizer.defaults
        on_device = len(shape) > 0 or defaults.get("fused") or defaults.get("capturable")
        return torch.empty(shape, dtype=dtype, device=weight.master.device if on_device else None)


def _by_master(master_weights: list[MasterWeight]) -> list[list[MasterWeight]]:
    sharing: dict[Tensor, list[MasterWeight]] = {}
    for weight in master_weights:
        sharing.setdefault(weight.master, []).append(weight)
    return list(sharing.values())


def _has_shape_of(weight: MasterWeight, key: str, value: Any) -> bool:
    return key != "step" and getattr(value, "shape", None) == weight.master.shape


def _is_per_weight(weight: MasterWeight, key: str, saved: SavedState) -> bool:
    """Whether this optimizer state has a value for each element of the weight, as moments do."""
    shape, _ = saved.tensors.get(optimizer_key(weight.name, key), (None, None))
    if key == "step":
        return False
    weight_shape, _ = saved.tensors[MODEL + weight.name]
    if shape != weight_shape or len(weight_shape):
        return shape == weight_shape
    # For a scalar, a counter has the shape of a moment. The other weights tell them apart.
    return not any(
        saved.tensors.get(optimizer_key(name.removeprefix(MODEL), key), (None,))[0] == shape
        for name, (other_shape, _) in saved.tensors.items()
        if name.startswith(MODEL) and len(other_shape)
    )


def _model_state(weights: list[MasterWeight], others: dict[str, Any]) -> dict[str, Any]:
    """The shards of `weights`, and the model's `others`, by checkpoint key."""
    shards = {weight.name: weight.select(weight.master) for weight in weights}
    return {MODEL + name: value for name, value in (shards | others).items()}
