"""Fits cross-entropy to the conventions of `transformers`, whose models shift their own labels."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.data import Data
from trainer.data.batching.collate import PROBE_BATCH_SIZE, input_names
from trainer.models.spec import spec_of
from trainer.tasks.own_loss import OwnLoss
from trainer.tasks.task import Task
from trainer.utils.errors import InputError

# Samples are read until they have shown this many targets, or until this many have been read.
_ENOUGH = 32


def fit(task: Task, model: nn.Module, data: Data, global_batch: int) -> Task:
    """The task to train with. Where a decoder's labels are its inputs, it may shift the data's."""
    spec = spec_of(model)
    if (ignored := task.ignore_index) is None:  # The user's own loss may shift them itself.
        return task
    own = task.is_default and spec.label_names and not spec.is_chain
    own_loss = functools.partial(OwnLoss, model, global_batch)
    is_decoder = spec.causal or spec.decoder_only or spec.wraps_decoder
    if not (own or is_decoder):
        return task
    inputs, targets = data.train.batch(np.zeros(PROBE_BATCH_SIZE, np.int64), 0, 0)
    if not is_decoder:
        task = own_loss(False, ["labels"]).as_task()
        has_more_labels = not input_names(inputs).isdisjoint(spec.label_names)
        task.needs_groups = isinstance(targets, list) or has_more_labels
        return task
    if task.is_default and "inputs_embeds" in input_names(inputs):
        raise InputError(
            "without input_ids, Pitstop cannot tell whether each label is its own position's token "
            "or the next; give the next, and set task._target_=torch.nn.CrossEntropyLoss"
        )
    sources = [one for split in (data.train, *data.val_sets.values()) for one in _users(split)]
    unshifted = [one for one in sources if _labels_are_inputs(one, ignored)]
    if unshifted and spec.wraps_decoder:
        raise InputError(
            f"the labels equal the input tokens, so the decoder in {type(model).__name__} may "
            "learn to copy; give each position the next token as its label, or if your model "
            "shifts its inputs, name a loss function of your own as the task"
        )
    if own and data.train in unshifted and unshifted == sources:
        return own_loss(True, ["labels"]).as_task()
    for source in unshifted:
        source.collate = functools.partial(_shifted, source.collate, ignored)
    if own and spec.has_penalty:
        return own_loss(False, ["labels", "shift_labels"]).as_task()
    return task


def _users(source: Any) -> Iterator[Any]:
    """The sources that hold a user's data set: this one, or some of a mixture's."""
    if hasattr(source, "collate"):
        yield source
    for one in getattr(source, "sources", ()):
        yield from _users(one)


def _labels_are_inputs(source: Any, ignored: int) -> bool:
    counted = same = only_same = only_next = 0
    for index in range(min(_ENOUGH, len(source) or 1)):
        inputs, labels = source.batch(np.full(PROBE_BATCH_SIZE, index), 0, 0)
        if isinstance(inputs, Mapping):
            inputs = inputs.get("input_ids")
        tokens = inputs[0] if isinstance(inputs, tuple | list) else inputs
        if not (isinstance(tokens, Tensor) and isinstance(labels, Tensor)):
            return False
        if tokens.shape != labels.shape or tokens.ndim != 2:
            return False
        counted += int((labels[0] != ignored).sum())
        same += int((labels[0] == tokens[0]).sum())
        # A token that repeats fits both conventions.
        is_own, is_next = (labels[0, :-1] == one for one in (tokens[0, :-1], tokens[0, 1:]))
        only_same += int((is_own & ~is_next).sum())
        only_next += int((is_next & ~is_own).sum())
        if counted >= _ENOUGH:
            break
    return same > 0.9 * counted and only_same > only_next


def _shifted(collate: Callable[[Any], Any], ignored: int, samples: Any) -> tuple[Any, Tensor]:
    inputs, labels = collate(samples)
    return inputs, F.pad(labels[:, 1:], (0, 1), value=ignored)
