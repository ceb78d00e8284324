"""Makes a batch of a user's samples."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import default_collate

from trainer.utils.errors import InputError

# The samples in a trial batch. Batch norm refuses one, and Mixup an odd number.
PROBE_BATCH_SIZE = 2
# The targets of question answering, which `transformers` takes in place of `labels`.
SPAN_LABELS = ("start_positions", "end_positions")


def collate(dataset: Any, samples: list[Any]) -> tuple[Any, Any]:
    """Makes `(inputs, targets)` of the samples, with the data set's `collate` if it has one."""
    batch = dataset.collate(samples) if getattr(dataset, "collate", None) else _stack(samples)
    if isinstance(batch, Mapping) and "labels" in batch:
        return {key: value for key, value in batch.items() if key != "labels"}, batch["labels"]
    if isinstance(batch, Mapping) and all(key in batch for key in SPAN_LABELS):
        inputs = dict(batch)
        return inputs, {key: inputs.pop(key) for key in SPAN_LABELS}
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise InputError(
            "the data set's samples must be (input, target) pairs, or dictionaries whose "
            "labels are the target; "
            "several inputs go in a tuple or a dictionary in first place"
        )
    inputs, targets = batch
    return inputs, targets


def input_names(inputs: Any) -> frozenset[str]:
    """The keys that a batch has values for. A `collate` may leave out what no sample has."""
    named = inputs if isinstance(inputs, Mapping) else {}
    return frozenset(key for key, value in named.items() if value is not None)


def _stack(samples: list[Any]) -> Any:
    try:
        return default_collate(samples)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"cannot stack the samples into a batch ({error}); give the data set a "
            "collate(samples) method, or for images set data.image_size"
        ) from None
