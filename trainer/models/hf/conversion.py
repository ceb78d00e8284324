"""Applies the rules by which `transformers` turns a model's files into its state, and back.

The library's own operations do the work, on as few tensors as the asked rows need.
"""

import copy
import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from trainer.models.hf.stored import LazyTensor


def as_in_memory(model: Any, stored: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The tensors of a model's files, as `from_pretrained` would name and shape them."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    renamings, converters = _by_kind(conversion_mapping.get_model_conversion_mapping(model))
    state = model.state_dict()
    prefix = model.base_model_prefix
    groups = _Groups(model, converters)
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, state)
        if name not in state:
            name, pattern = loading.rename_source_key(key, [], [], prefix, state)
        if name in state:
            groups.add(name, pattern, stored[key])
    return groups.results()


def as_in_files(model: Any, state: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The tensors of a model's state, as `save_pretrained` would name and shape them."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    rules = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    rules = [rule for rule in rules if not isinstance(rule, loading.PrefixChange)]
    renamings, converters = _by_kind([rule.reverse_transform() for rule in reversed(rules)])
    groups = _Groups(model, converters)
    for key in sorted(state, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, [], converters)
        groups.add(name, pattern, state[key])
    results = groups.results().items()
    return {loading.rename_source_key(key, renamings, [])[0]: tensor for key, tensor in results}


def _by_kind(rules: list[Any]) -> tuple[list[Any], list[Any]]:
    """The rules that only rename, and those that convert."""
    converters = [rule for rule in rules if hasattr(rule, "operations")]
    return [rule for rule in rules if rule not in converters], converters


class _Groups:
    """Collects the tensors that are converted together, by the name of their first result."""

    def __init__(self, model: Any, converters: list[Any]) -> None:
        self._model = model
        self._converters = {pattern: one for one in converters for pattern in one.source_patterns}
        self._sources: dict[str, dict[str, list[LazyTensor]]] = defaultdict(dict)
        self._unchanged: dict[str, LazyTensor] = {}
        self._latest: dict[Any, dict[str, Tensor]] = {}

    def add(self, name: str, pattern: str | None, tensor: LazyTensor) -> None:
        """Adds a tensor that has matched a converter's `pattern`, or none."""
        if pattern is None:
            self._unchanged.setdefault(name, tensor)
        else:
            self._sources[name].setdefault(pattern, []).append(tensor)

    def results(self) -> dict[str, LazyTensor]:
        """The converted tensors, in the order in which they are cheapest to read."""
        results = dict(self._unchanged)
        for name in self._sources:
            results |= self._results_of(name)
        return results

    def _results_of(self, name: str) -> dict[str, LazyTensor]:
        sources = self._sources[name]
        operations = self._converters[next(iter(sources))].operations
        first, last = operations[0], operations[-1]
        mixing = {type(one).__name__ for one in operations if not _keeps_rows(one)}
        # Experts are stacked from a tensor each, or taken apart into those.
        stacks = mixing == {"MergeModulelist"} == {type(first).__name__} and not first.dim
        unstacks = mixing == {"SplitModulelist"} == {type(last).__name__} and not last.dim
        empty = self._convert(
            name,
            {
                pattern: [
                    torch.empty(one.shape, dtype=one.dtype, device="meta")
                    for one in (tensors[:1] if stacks else tensors)
                ]
                for pattern, tensors in sources.items()
            },
        )
        tensors = next(iter(sources.values()))
        results = {}
        # Unstacked, the results come as all experts' first matrix, then all their second.
        experts = tensors[0].length if unstacks else len(empty)
        for place, (key, tensor) in sorted(enumerate(empty.items()), key=lambda x: x[0] % experts):
            shape = (len(tensors), *tensor.shape[1:]) if stacks else tuple(tensor.shape)
            read: Any = functools.partial(self._of_whole, name, place, None)
            if unstacks:
                read = functools.partial(self._of_whole, name, place // experts, place % experts)
            elif stacks or not mixing:
                read = functools.partial(self._of_rows, name, key, stacks)
            results[key] = LazyTensor(shape, tensor.dtype, read)
        return results

    def _of_rows(self, name: str, key: str, stacks: bool, first: int, last: int) -> Tensor:
        sources = {
            pattern: [one.whole() for one in tensors[first:last]]
            if stacks
            else [one.rows(first, last) for one in tensors]
            for pattern, tensors in self._sources[name].items()
        }
        return self._convert(name, sources)[key]

    def _of_whole(self, name: str, place: int, expert: int | None, first: int, last: int) -> Tensor:
        """Converts a whole group or one expert of it, and keeps that for the next rows."""
        if (name, expert) not in self._latest:
            self._latest.clear()
            sources = {
                pattern: [
                    one.whole() if expert is None else one.rows(expert, expert + 1)
                    for one in tensors
                ]
                for pattern, tensors in self._sources[name].items()
            }
            self._latest[name, expert] = self._convert(name, sources)
        result = list(self._latest[name, expert].values())[place]
        return result[first:last] if result.ndim else result

    def _convert(self, name: str, sources: dict[str, list[Tensor]]) -> dict[str, Tensor]:
        converter = copy.copy(self._converters[next(iter(sources))])
        converter.collected_tensors = sources
        results = converter.convert(name, model=self._model, config=self._model.config)
        return {key: one[0] if isinstance(one, list) else one for key, one in results.items()}


def _keeps_rows(operation: Any) -> bool:
    """Whether each row of its results comes from the same row of its inputs."""
    kind = type(operation).__name__
    if kind == "Transpose":
        return not operation.check_dims and min(operation.dim0, operation.dim1) > 0
    return kind in ("Concatenate", "Chunk") and operation.dim > 0
