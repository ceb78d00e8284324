"""The one form in which strategies see a task, whether it is ours or the user's."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from trainer.config.targets import parameters
from trainer.data import IGNORE
from trainer.models import CustomCall
from trainer.tasks.cross_entropy import CrossEntropy
from trainer.utils.errors import InputError, blaming

# In the sums of an evaluation, this marks those of the task's own `metrics`.
_METRIC = "metric."
_MOST_UNSUMMARIZED = 100
REMEDY_FOR_A_MEAN = "or add task.reduction=mean"


class Losses(NamedTuple):
    """The sum to differentiate, and the sums to report: `loss`, and any `loss_NAME`."""

    total: Tensor
    reported: dict[str, Tensor]


def require_one_shape(name: str, first: Any, second: Any) -> None:
    """Refuses a metric whose shape differs between two batches, since a sum would broadcast it."""
    if name.startswith(_METRIC) and first != second:
        raise InputError(
            f"the task's metric {name.removeprefix(_METRIC)} has the shape {list(first)} for one "
            f"batch and {list(second)} for another; return a sum of a fixed shape"
        )


class Task:
    """A loss with its count, and whichever of the optional hooks its author has written."""

    def __init__(
        self,
        name: str,
        loss: Callable[[Any, Any], Any],
        count: Callable[[Any], Any],
        hooks: Any = None,
        is_mean: bool = False,
        whole_batch: bool = False,
        declared: bool = False,
    ) -> None:
        """`hooks` is the object that may have `forward`, `correct`, `metrics` and `summarize`.

        If it is `declared`, its author has said whether it is a mean or a sum.
        """
        self.name = name
        self.is_mean = is_mean
        self.whole_batch = whole_batch
        self.is_default = False
        self.is_built_in = False
        # Set for a cross-entropy: the target that it leaves out.
        self.ignore_index: int | None = None
        # Whether it divides by something that `count` cannot know, such as a batch's boxes.
        self.needs_groups = False
        self._declared = declared
        self._why_untried: str | None = None
        self._loss = loss
        self._count = count
        self._hooks = {
            hook: method
            for hook in ("forward", "correct", "metrics", "summarize")
            if callable(method := getattr(hooks, hook, None))
        }
        if "forward" in self._hooks and not _calls_a_model(name, self._hooks["forward"]):
            del self._hooks["forward"]
        self._checked = False
        # Whether the loss may couple the samples of a batch. The preflight check sets it.
        self.may_couple = False

    @classmethod
    def default(cls) -> "Task":
        """Cross-entropy, which strategies may compile, chunk and shard."""
        source = CrossEntropy()
        task = cls("cross_entropy", source.loss, source.count, source)
        task.is_default = task.is_built_in = True
        task.ignore_index = IGNORE
        return task

    @property
    def calls_the_model(self) -> bool:
        """Whether it has a `forward` of its own."""
        return "forward" in self._hooks

    def check_in_first_step(self, why_untried: str | None) -> None:
        """Stands in for a trial. Given a reason, a loss is refused if that step cannot tell."""
        self.may_couple = self._checked = False
        self._why_untried = None if self._declared else why_untried

    def compile(self, dynamic: bool | None) -> None:
        """Compiles the default loss, which saves a copy of the logits in fp32."""
        if self.is_default:
            self._loss = torch.compile(CrossEntropy().loss, dynamic=dynamic)

    def model_inputs(self, inputs: Any, targets: Any) -> Any:
        """What `trainer.models.call` takes to run the model on this batch."""
        return CustomCall(inputs, targets, self._forward) if self.calls_the_model else inputs

    def count(self, targets: Any) -> float:
        """How many targets these are, or what they weigh."""
        with self._blaming("count"):
            count = self._count(targets)
        return count if self.is_default else float(count)

    def losses(self, outputs: Any, targets: Any, count: float) -> Losses:
        """The summed losses on `targets`, of which there are `count`."""
        if self.is_default:
            loss = self._loss(outputs, targets)
            return Losses(loss, {"loss": loss})
        outputs = tree_map_only(Tensor, upcast, outputs)
        losses = self._summed(outputs, targets, count)
        if not self._checked:
            self._require_a_sum(losses.total, outputs, targets, count)
        return losses

    def scores(self, outputs: Any, targets: Any, count: float) -> dict[str, Any]:
        """The sums of an evaluation on one batch, to be added up and then summarized."""
        sums: dict[str, Any] = {"count": count, **self.losses(outputs, targets, count).reported}
        correct = self._run("correct", outputs, targets) if "correct" in self._hooks else None
        if correct is not None:
            sums["correct"] = correct
        if "metrics" in self._hooks:
            outputs = tree_map_only(Tensor, upcast, outputs)
            metrics = self._run("metrics", outputs, targets)
            with self._blaming("metrics"):
                for name, value in self._named(metrics, "metrics"):
                    sums[f"{_METRIC}{name}"] = torch.as_tensor(value, dtype=torch.float64)
        return sums

    def summarize(self, sums: dict[str, Tensor]) -> dict[str, float]:
        """Turns the sums over a whole validation set into its numbers, by name."""
        count = float(sums.get("count", 0))
        divisor = count or 1
        losses = {name: float(sums[name]) / divisor for name in sums if name.startswith("loss")}
        scores = {"loss": 0.0} | losses | {"count": round(count)}
        if "correct" in sums:
            scores["accuracy"] = float(sums["correct"]) / divisor
        own = {name.removeprefix(_METRIC): sums[name] for name in sums if name.startswith(_METRIC)}
        if "summarize" in self._hooks:
            numbers = self._named(self._run("summarize", own, count), "summarize")
        else:
            numbers = [(name, value / divisor) for name, value in own.items()]
        for name, value in numbers:
            if name in scores:
                raise InputError(f"the task {self.name} gives a metric {name}; that name is taken")
            scores |= self._flattened(name, torch.as_tensor(value, dtype=torch.float64))
        return scores

    def _flattened(self, name: str, values: Tensor) -> dict[str, float]:
        if values.numel() == 1:
            return {name: float(values)}
        if values.numel() > _MOST_UNSUMMARIZED:
            raise InputError(
                f"the metric {name} of {self.name} has the shape {list(values.shape)}; "
                "turn it into a few numbers in summarize(sums, count)"
            )
        return {f"{name}_{index}": value for index, value in enumerate(values.flatten().tolist())}

    def _forward(self, model: nn.Module, inputs: Any, targets: Any) -> Any:
        return self._run("forward", model, inputs, targets)

    def _run(self, hook: str, *arguments: Any) -> Any:
        with self._blaming(hook):
            return self._hooks[hook](*arguments)

    def _blaming(self, phase: str) -> Any:
        return blaming(f"{phase} of the task {self.name}")

    def _named(self, values: Any, hook: str) -> list[tuple[str, Any]]:
        if not isinstance(values, Mapping):
            kind = type(values).__name__
            raise InputError(f"{self.name}.{hook} returns a {kind}; it has to be a dictionary")
        return [(str(name), value) for name, value in values.items()]

    def _summed(self, outputs: Any, targets: Any, count: float) -> Losses:
        # The mean of nothing is NaN. It still runs, so that all ranks reach the same weights.
        of_nothing = self.is_mean and not count
        if of_nothing:
            outputs = tree_map_only(Tensor, _with_zero_gradient, outputs)
        with self._blaming("loss"):
            result = self._loss(outputs, targets)
        sums = {}
        for name, value in result.items() if isinstance(result, Mapping) else [("loss", result)]:
            if not isinstance(value, Tensor) or (self.is_mean and value.numel() != 1):
                raise InputError(
                    f"the {name} that the task {self.name} returns has to be a tensor, and for "
                    "a mean a single number; the loss may also be a dictionary of those"
                )
            key = "loss" if name == "loss" else f"loss_{name}"
            value = value.nan_to_num(0, 0, 0) if of_nothing else value
            sums[key] = value.sum() * count if self.is_mean else value.sum()
        total = functools.reduce(torch.add, sums.values())
        return Losses(total, {"loss": total} | sums)

    @torch.no_grad()
    def _require_a_sum(self, total: Tensor, outputs: Any, targets: Any, count: float) -> None:
        """Refuses a loss that does not double when the batch is doubled.

        An undeclared mean would make the gradient depend on how the batch is split.
        """
        once = float(total)
        self._checked = once != 0
        try:
            outputs, targets = _doubled((outputs, targets), self.whole_batch)
            twice = float(self._summed(outputs, targets, 2 * count).total)
        except (RuntimeError, ValueError, IndexError, InputError):  # They lack a row a sample.
            if self._why_untried:
                raise InputError(
                    f"Pitstop cannot tell whether the loss of {self.name} is a sum or a mean: in "
                    f"a trial on a few samples {self._why_untried}. Say which, with "
                    "task.reduction=sum or task.reduction=mean"
                ) from None
            return
        if not abs(twice - 2 * once) > 0.1 * abs(once) > 0:
            return
        grows = abs(twice) > 2 * abs(once)
        if (grows and self.may_couple) or (self.whole_batch and (grows or self.is_mean)):
            return
        if self.is_mean:
            raise InputError(
                f"the task's reduction is mean, but twice the batch gives {twice / once / 2:.2f} "
                "times the loss. If it is a sum, remove that; if it couples the samples of a "
                "batch, add task.whole_batch=true"
            )
        raise InputError(
            "the task's loss is a mean, or has one in it: twice the batch gives "
            f"{twice / once:.2f} times the loss. Return the sum (reduction='sum'), and Pitstop "
            f"divides it by the number of targets on all ranks; {REMEDY_FOR_A_MEAN}"
        )


def _calls_a_model(name: str, forward: Callable[..., Any]) -> bool:
    """Whether `forward` is the hook. A loss that is an `nn.Module` has one of another kind."""
    if str(getattr(forward, "__module__", "")).startswith("torch."):
        return False
    taken = [one for one in parameters(forward).values() if one.kind < one.KEYWORD_ONLY]
    any_number = any(one.kind is one.VAR_POSITIONAL for one in taken)
    required = sum(one.default is one.empty for one in taken) - any_number
    if taken and taken[0].name == "model":
        if required > 3 or (len(taken) < 3 and not any_number):
            raise InputError(f"{name}.forward has to take (model, inputs, targets)")
        return True
    return required == 3 or (any_number and required < 2)


def _doubled(batch: Any, whole_batch: bool) -> Any:
    """Each sample twice. A whole batch may also have single numbers, which stay."""
    tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]
    several = any(leaf.ndim and len(leaf) > 1 for leaf in tensors)

    def double(leaf: Tensor) -> Tensor:
        is_single = not leaf.ndim or (several and leaf.numel() == 1)
        return leaf if whole_batch and is_single else torch.cat([leaf, leaf])

    return tree_map_only(Tensor, double, batch)


def _with_zero_gradient(output: Tensor) -> Tensor:
    if output.requires_grad:
        output = output.view_as(output)  # It may be a parameter, which would keep the hook.
        output.register_hook(torch.zeros_like)
    return output


def upcast(tensor: Tensor) -> Tensor:
    """`tensor` in fp32 if it is of 16-bit floats, and else as it is."""
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor
