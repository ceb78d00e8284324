"""Shows a task the outputs of the whole global batch, however ranks and micro-batches split it.

The outputs are gathered without their graph. The loss on them gives a gradient for each one, and
each micro-batch then runs its backward pass from its own rows of that gradient.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only, tree_unflatten

from trainer.data.batching.loader import MicroBatch
from trainer.distributed.world import World
from trainer.optim.update import weighted
from trainer.tasks.task import Task, upcast
from trainer.utils.errors import InputError
from trainer.utils.seeds import derive_seed, seed_all


class _Piece(NamedTuple):
    """What the other ranks have to know about one micro-batch."""

    position: int
    samples: int
    targets: float
    seed: int
    # For each leaf of the outputs and targets: its shape and dtype, or None if it is None.
    leaves: list[tuple[tuple[int, ...], torch.dtype] | None]


class _Gathered(NamedTuple):
    """The whole batch, with where this rank's micro-batches lie in it."""

    leaves: list[Any]
    # For each leaf: whether it has a row for each sample. If not, it is one number for all.
    by_sample: list[bool]
    first_rows: dict[int, int]
    samples: int
    # The sum of the micro-batches' counts, by which the step divides.
    targets: float


class WholeBatch:
    """Computes a loss that couples samples. All ranks call `differentiate` and `score` together."""

    def __init__(self, task: Task, world: World, contributes: bool) -> None:
        """Of the ranks that have the same outputs, exactly one `contributes` them."""
        self.task = task
        self.world = world
        self.contributes = contributes
        # Whether a rank has one micro-batch, which can gather within its only forward pass.
        self.in_one_pass = False
        self._leaves: dict[int, list[Any]] = {}
        self._structure: TreeSpec | None = None
        self._gradients: dict[int, list[Tensor | None]] = {}

    def add(self, micro: MicroBatch, outputs: Any, targets: Any) -> None:
        """Keeps the outputs of a micro-batch until the others are there too."""
        leaves, self._structure = tree_flatten((outputs, targets))
        self._leaves[id(micro)] = tree_map_only(Tensor, lambda leaf: upcast(leaf.detach()), leaves)

    def differentiate(self, micro_batches: list[MicroBatch]) -> dict[str, Tensor]:
        """Computes the gradient of each output, and returns the summed losses of the batch."""
        whole = self._gather(micro_batches)
        if not self._structure or not whole:  # An earlier stage of a pipeline.
            return {}
        outputs = self._structure.child(0).num_leaves
        inputs = {
            index: leaf.requires_grad_()
            for index, leaf in enumerate(whole.leaves[:outputs])
            if isinstance(leaf, Tensor) and leaf.is_floating_point()
        }
        if not inputs:
            raise InputError(
                "with whole_batch, the outputs have to be tensors, in tuples or dictionaries"
            )
        with torch.enable_grad():
            outputs, targets = tree_unflatten(whole.leaves, self._structure)
            count = self.task.count(targets)
            losses = self.task.losses(outputs, targets, count)
            scale = whole.targets / (count or 1)
            total = weighted(losses.total, scale)
            found = torch.autograd.grad(total, list(inputs.values()), materialize_grads=True)
        gradients = dict(zip(inputs, found, strict=True))
        self._gradients = {
            id(micro): [
                _rows_of(gradients.get(index), by_sample, whole, micro)
                for index, by_sample in enumerate(whole.by_sample)
            ]
            for micro in micro_batches
        }
        return {name: value.detach() * scale for name, value in losses.reported.items()}

    def surrogate(self, micro: MicroBatch, outputs: Any) -> Tensor:
        """A scalar whose gradient for `outputs` is that of the whole batch's loss."""
        leaves, _ = tree_flatten(outputs)
        terms = [
            (leaf.nan_to_num(0, 0, 0) * gradient).sum()  # A masked logit is infinite.
            for leaf, gradient in zip(leaves, self._gradients[id(micro)], strict=False)
            if gradient is not None
        ]
        return torch.stack(terms).sum()

    def score(self, micro_batches: list[MicroBatch]) -> dict[str, Any]:
        """The task's sums for an evaluation, on the whole batch."""
        whole = self._gather(micro_batches)
        if not self._structure or not whole:
            return {}
        outputs, targets = tree_unflatten(whole.leaves, self._structure)
        return self.task.scores(outputs, targets, self.task.count(targets))

    def _gather(self, micro_batches: list[MicroBatch]) -> _Gathered | None:
        local, self._leaves = self._leaves, {}
        real = [micro for micro in micro_batches if micro.samples and id(micro) in local]
        mine = [
            _Piece(m.position, m.samples, m.count, m.seed, list(map(_describe, local[id(m)])))
            for m in real
        ]
        by_rank = self.world.all_gather_object((self.contributes, mine))
        pieces = [piece for contributes, some in by_rank if contributes for piece in some]
        if not pieces:
            return None
        pieces.sort(key=lambda piece: piece.position)
        by_sample = _by_sample(pieces)
        # Every rank has to compute the same loss, also if that draws random numbers.
        seed_all(derive_seed(pieces[0].seed, "loss"), self.world.device)
        samples = sum(piece.samples for piece in pieces)
        first_rows = {
            id(micro): sum(piece.samples for piece in pieces if piece.position < micro.position)
            for micro in real
        }
        leaves = list(next(iter(local.values()), pieces[0].leaves))
        for index, described in enumerate(pieces[0].leaves):
            if not described:
                continue
            shape, dtype = described
            shape = (samples, *shape[1:]) if by_sample[index] else shape
            # Each rank fills in its own rows, and the sum over ranks is the whole.
            wide = dtype if dtype.is_floating_point and by_sample[index] else None
            wide = wide or (torch.int64 if by_sample[index] else torch.float64)
            whole = torch.zeros(shape, dtype=wide, device=self.world.device)
            for micro in real if self.contributes else ():
                values = local[id(micro)][index]
                if by_sample[index]:
                    whole[first_rows[id(micro)] :][: micro.samples] = values
                else:
                    whole += values.double() * micro.samples
            self.world.all_reduce_sum(whole)
            leaves[index] = (whole if by_sample[index] else whole / samples).to(dtype)
        return _Gathered(leaves, by_sample, first_rows, samples, sum(p.targets for p in pieces))


def _describe(leaf: Any) -> tuple[tuple[int, ...], torch.dtype] | None:
    if leaf is not None and not isinstance(leaf, Tensor):
        raise InputError(
            "with whole_batch, all outputs and targets have to be tensors, in tuples or "
            f"dictionaries; one is a {type(leaf).__name__}"
        )
    return None if leaf is None else (tuple(leaf.shape), leaf.dtype)


def _by_sample(pieces: list[_Piece]) -> list[bool]:
    """For each leaf, whether it has a row for each sample. It refuses what cannot be joined."""
    if len({len(piece.leaves) for piece in pieces}) > 1:
        raise InputError("with whole_batch, all outputs and targets have to be tensors")
    found = []
    for leaves in zip(*(piece.leaves for piece in pieces), strict=True):
        shapes = [leaf[0] for leaf in leaves if leaf]
        rows = all(s[:1] == (p.samples,) for s, p in zip(shapes, pieces, strict=False))
        joinable = rows and len({shape[1:] for shape in shapes}) <= 1
        if not joinable and not (len(set(shapes)) == 1 and torch.Size(shapes[0]).numel() == 1):
            raise InputError(
                "with whole_batch, each output and target needs one row of a fixed shape for each "
                f"sample, or has to be a single number; micro-batches of "
                f"{[piece.samples for piece in pieces[:4]]} samples give {shapes[:4]}"
            )
        found.append(joinable)
    return found


def _rows_of(
    gradient: Tensor | None, by_sample: bool, whole: _Gathered, micro: MicroBatch
) -> Tensor | None:
    """The part of one output's gradient that belongs to `micro`."""
    if gradient is None:
        return None
    if not micro.samples:
        return gradient.new_zeros(())
    if by_sample:
        return gradient[whole.first_rows[id(micro)] :][: micro.samples]
    return gradient * (micro.samples / whole.samples)
