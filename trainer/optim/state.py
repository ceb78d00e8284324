"""An optimizer's state of any structure, as flat dictionaries of tensors and JSON values."""

import contextlib
import copy
from collections.abc import Iterator, MutableMapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from trainer.optim.optimizer import KIND
from trainer.utils.nested import Flat, Unstorable, describe, flatten_state, unflatten_state

# Attributes that are torch's, or that a step sets for its kernel.
_NOT_STATE = ("defaults", "state", "param_groups", "grad_scale", "found_inf")


class OptimizerState:
    """Reads and replaces an optimizer's state. Make it before the first step."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        # A wrapper, such as Lookahead, leaves state with the optimizer inside it.
        self._stores = {"": optimizer.state} | {
            name: inner.state
            for name, inner in vars(optimizer).items()
            if isinstance(inner, Optimizer) and inner.state is not optimizer.state
        }
        # Adagrad, for one, makes its state in its constructor.
        self._begun = {key for key, state in optimizer.state.items() if state}
        self._initial_group_numbers = copy.deepcopy(self._group_numbers())
        self._initial_shared = {
            name: description for name, description, _ in self._shared_entries()
        }

    def of(self, parameter: Tensor) -> Flat:
        """One parameter's state. Its tensors are the live ones."""
        states = {name: store.get(parameter, {}) for name, store in self._stores.items()}
        return flatten_state(states if len(states) > 1 else states[""])

    def put(self, parameter: Tensor, flat: Flat) -> None:
        """Sets one parameter's state from `flat`, in the form that `of` returns."""
        state = unflatten_state(flat)
        # State that is not filed by store is the outer optimizer's.
        by_store = state if len(self._stores) > 1 and "" in state else {"": state}
        for name, values in by_store.items():
            self._stores[name][parameter].update(values)

    def forget(self, parameter: Tensor) -> None:
        """Drops the state that steps have made for one parameter."""
        for store in self._stores.values() if parameter not in self._begun else ():
            store.pop(parameter, None)

    def in_groups(self) -> dict[tuple[str, str], Any]:
        """The state kept in `param_groups`, by the group's name and the key.

        Some optimizers keep counters beside their settings, so tensors and numbers that have
        changed since the start count as state.
        """
        return {
            group_and_key: value
            for group_and_key, value in self._group_numbers().items()
            if isinstance(value, Tensor) or value != self._initial_group_numbers.get(group_and_key)
        }

    def put_in_groups(self, values: dict[tuple[str, str], Any]) -> None:
        """Resets the groups' numbers to their initial values, then sets `values` over them."""
        for group in self.optimizer.param_groups:
            merged = copy.deepcopy(self._initial_group_numbers) | values
            group.update(
                {key: value for (kind, key), value in merged.items() if kind == group[KIND]}
            )

    def shared(self) -> Flat:
        """The other state that belongs to no parameter, such as a counter in an attribute.

        It includes only tensors and what has changed since the start.
        """
        holders = self._holders()
        changed = {
            (holder, key): holders[holder][key]
            for (holder, key), description, tensors in self._shared_entries()
            if tensors or description != self._initial_shared.get((holder, key))
        }
        return flatten_state(changed)

    def put_shared(self, flat: Flat) -> None:
        """Sets the state that `shared` returned."""
        holders = self._holders()
        for (holder, key), value in unflatten_state(flat).items():
            if holder in holders:  # Another stage of a pipeline may have other groups.
                holders[holder][key] = value

    def _group_numbers(self) -> dict[tuple[str, str], Any]:
        return {
            (group[KIND], key): value
            for group in self.optimizer.param_groups
            for key, value in group.items()
            if key != "lr" and isinstance(value, Tensor | int | float)
        }

    def _holders(self) -> dict[str, MutableMapping[Any, Any]]:
        """The dictionaries in which an optimizer may keep state that belongs to no parameter."""
        groups: dict[str, Any] = {
            f"group {group[KIND]}": group for group in self.optimizer.param_groups
        }
        return {"attributes": vars(self.optimizer), "state": self.optimizer.state, **groups}

    def _shared_entries(self) -> Iterator[tuple[tuple[str, str], Any, list[Tensor]]]:
        """For each storable entry of those: its holder and key, its JSON form and its tensors."""
        for name, holder in self._holders().items():
            for key, value in holder.items():
                if not isinstance(key, str) or key.startswith(("_optimizer_", "_warned")):
                    continue
                if name.startswith("group "):
                    if key in ("params", "lr") or isinstance(value, Tensor | int | float):
                        continue
                elif name == "attributes" and key in _NOT_STATE:
                    continue
                # Functions and the like are not state. `require_resumable` finds what else is lost.
                with contextlib.suppress(Unstorable):
                    tensors: list[Tensor] = []
                    yield (name, key), describe(value, tensors), tensors
