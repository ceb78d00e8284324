"""Loads data and cuts it into batches. This module has the types that all formats share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

# A target with this value is left out of the loss, as in torch's cross-entropy.
IGNORE = -100


@dataclass(frozen=True)
class History:
    """What a run has learnt of its data so far. The default is that of a new run."""

    # The names of the classes that the model has learnt, and whether it is only being evaluated,
    # so that there can be no others.
    labels: list[str] | None = None
    labels_are_fixed: bool = False


@dataclass(frozen=True)
class HeadFacts:
    """What the data has to know of a Hugging Face model that is no causal language model."""

    auto_class: str
    # Whether the user has named that class.
    is_chosen: bool
    # The names of the classes, if the model's files hold a classifier of this kind.
    labels: list[str]
    pad_token: int | None
    vocab_size: int | None
    has_token_types: bool
    # Whether the data may have no other classes than `labels`.
    labels_are_fixed: bool = False
    # Whether a label is a score, even if it is whole or a cell. None leaves that to how they look.
    takes_scores: bool | None = False
    # Of an image model: the side and the channels in its config, and whether it is one of timm's.
    image_size: int | None = None
    image_size_is_chosen: bool = False
    channels: int = 3
    is_timm: bool = False
    # Of a model that transcribes: its decoder's first token, and the most that it can write.
    start_token: int | None = None
    target_positions: int | None = None


@dataclass(frozen=True)
class LoadContext:
    """What a data format has to know of the run in order to load."""

    # The number of tokens in a sample.
    context: int = 0
    # The model's tokenizer, hub revision and vocabulary size, if it has them.
    tokenizer: str | None = None
    revision: str | None = None
    vocab_size: int | None = None
    # Called during long work, which the watchdog would otherwise take for a hang.
    beat: Callable[[], None] = lambda: None
    history: History = History()
    # Takes a line for the console, about a file or a folder that is left out.
    note: Callable[[str], None] = lambda line: None
    head: HeadFacts | None = None
    # Takes the entries of `Data.versions`.
    versions: dict[str, str] = field(default_factory=dict)
    # All the files at a URL, if that has been listed already.
    listed: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def known_classes(self) -> History:
        """The classes that the model has already, from the run or from its own files."""
        return History(self.head.labels, self.head.labels_are_fixed) if self.head else self.history


class Source(Protocol):
    """One split of the data, with random access by batch."""

    def __len__(self) -> int: ...

    def batch(self, indices: np.ndarray, seed: int, position: int) -> tuple[Any, Any]:
        """Loads the samples at `indices` as a batch of inputs and targets.

        A sample's randomness comes from `seed` and from `position` plus its offset in the batch.
        """


class TokenSource(Source, Protocol):
    """A `Source` of padded rows of tokens, which knows where their padding and documents begin."""

    def lengths(self, indices: np.ndarray, seed: int) -> np.ndarray:
        """How many of each sample's tokens are needed at most. It reads no tokens."""

    def document_starts(self, indices: np.ndarray, seed: int) -> np.ndarray:
        """For each token of each sample, whether it is kept apart from those before it."""


@dataclass
class DataInfo:
    """What models and checkpoints need to know of the data."""

    # Differs whenever the training samples do, as far as the format can tell.
    fingerprint: str
    vocab_size: int | None = None
    classes: int | None = None
    # For a Hugging Face classifier: what the run's loss and targets make of its outputs.
    problem_type: str | None = field(default=None, compare=False, kw_only=True)
    # The shape of one input, if it is a tensor.
    shape: list[int] | None = None
    tokenizer: dict[str, str] | None = None
    # Digests by name, to say which file has changed. Behind an `@` is the time of a sampled file.
    files: dict[str, str] = field(default_factory=dict, compare=False)
    # The names of the classes, where the data gives them.
    labels: list[str] | None = field(default=None, compare=False)
    # Set for samples that are padded with this token, and come with an attention mask.
    pad_token: int | None = None
    # For a Hugging Face image model: the whole `preprocessor_config.json` of an image processor
    # that prepares images as the run does for validation. For timm's it has only `pretrained_cfg`.
    pixels: dict[str, Any] | None = field(default=None, compare=False)
    # Whether some samples are chats, so that a prompt belongs into the chat template.
    has_chats: bool = field(default=False, compare=False)

    # Set if the model's processor has made the samples: the changes to its settings.
    processor: dict[str, Any] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if len(self.files) > 10_000:  # Too many to write into every checkpoint's manifest.
            self.files = {}


@dataclass
class Data:
    """A loaded data set: its two splits, and what the trainer has to know about them."""

    train: Source
    val: Source | None
    info: DataInfo
    # Set if every training sample has this many cross-entropy targets.
    targets_per_sample: int | None = None
    # False if `train` shuffles by itself, and takes stream positions as its indices.
    shuffle: bool = True
    # Whether loading is worth processes of its own, even without a GPU.
    costly: bool = False
    # The mean number of tokens in a training sample of text, without its padding.
    tokens_per_sample: float | None = None
    # Broken records that were left out, and lines for the console.
    skipped: int = 0
    notes: list[str] = field(default_factory=list)
    # Validation sets by name, which a user's own data may have in place of `val`.
    named_val: dict[str, Source] = field(default_factory=dict)
    # Whether the splits are `TokenSource`s, and whether `data.mask_documents` divides a sample.
    is_text: bool = False
    has_documents: bool = False
    # For each class, how many training and how many validation targets have it.
    class_counts: np.ndarray | None = None
    # For the files that training reads where they lie: a digest, with the time of those that are
    # too large to compare. Within one launch they must not change.
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def val_sets(self) -> dict[str, Source]:
        """All validation sets by name. That of `val` is empty."""
        return ({"": self.val} if self.val else {}) | self.named_val

    @property
    def epoch_size(self) -> int | None:
        """The samples in an epoch. A stream or a mixture has no such number."""
        return (len(self.train) or None) if self.shuffle else None
