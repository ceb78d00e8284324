"""Makes a task of a user's loss: a task object, a `torch.nn` loss or a plain function."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.loss import _Loss as _TorchLoss
from torch.utils._pytree import tree_leaves

from trainer.config.schema.custom import Custom
from trainer.config.targets import check_arguments, instantiate, locate, parameters
from trainer.tasks.task import Task
from trainer.utils.errors import InputError, either

# What the section `task` may say about a loss that has no such argument of its own.
_DECLARATIONS = {"reduction": ("mean", "sum"), "whole_batch": (True, False)}


def from_config(config: Custom, device: torch.device, classes_last: bool) -> Task:
    """The task that the section `task` names.

    A class or factory is called; a function of outputs and targets is the loss itself.
    """
    target = locate("task", config.target)
    signature = parameters(target)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.values())
    # A class without a constructor of its own seems to take anything.
    takes_any = takes_any and getattr(target, "__init__", None) is not nn.Module.__init__
    declared = {k: v for k, v in config.arguments.items() if k in _DECLARATIONS}
    passed = {key for key in declared if key in signature or (takes_any and key == "reduction")}
    arguments = {k: v for k, v in config.arguments.items() if k not in declared or k in passed}
    is_torch_loss = inspect.isclass(target) and issubclass(target, _TorchLoss)
    if is_torch_loss and not hasattr(target, "count"):
        declared = {key: value for key, value in declared.items() if key not in passed}
    declarations({key: declared[key] for key in declared.keys() - passed})
    unset = [k for k, p in signature.items() if p.default is p.empty and k not in arguments]
    if inspect.isclass(target) or len(unset) < 2:
        loss = instantiate("task", Custom(config.target, arguments))
    else:
        check_arguments("task", target, arguments, supplied=unset[:2])
        loss = functools.update_wrapper(functools.partial(target, **arguments), target)
    return adapt(loss, device, classes_last, **declared)


def declarations(settings: dict[str, Any]) -> dict[str, Any]:
    """Those of the section's `settings` that describe the loss, checked."""
    declared = {key: value for key, value in settings.items() if key in _DECLARATIONS}
    for key, value in declared.items():
        if value not in _DECLARATIONS[key]:
            choices = either([str(choice).lower() for choice in _DECLARATIONS[key]])
            raise InputError(f"task.{key}={value} must be {choices}")
    return declared


def adapt(loss: Any, device: torch.device, classes_last: bool = False, **declared: Any) -> Task:
    """Wraps a user's loss as a `Task`.

    `classes_last` says that the model is known to give `[batch, time, classes]`. What is `declared`
    wins over the loss's own attributes `reduction` and `whole_batch`.
    """
    name = getattr(loss, "__name__", type(loss).__name__)
    if isinstance(loss, nn.Module):
        if any(parameter.requires_grad for parameter in loss.parameters()):
            raise InputError(
                "the task has trainable parameters; move them into the model, or freeze them"
            )
        loss = copy.deepcopy(loss).to(device)
    reduction = declared.get("reduction", getattr(loss, "reduction", None))
    is_mean = reduction == "mean"
    whole_batch = bool(declared.get("whole_batch", getattr(loss, "whole_batch", False)))
    if hasattr(loss, "loss") and hasattr(loss, "count"):
        if isinstance(loss, _TorchLoss):  # Its constructor sets the attribute by default.
            is_mean = declared.get("reduction", getattr(type(loss), "reduction", None)) == "mean"
        return Task(name, loss.loss, loss.count, loss, is_mean, whole_batch, bool(reduction))
    if not callable(loss):
        raise InputError(
            f"the task is a {type(loss).__name__}; it must be a loss function, "
            "or have the methods count(targets) and loss(outputs, targets)"
        )
    count: Any = _count_samples
    if isinstance(loss, nn.Module) and hasattr(loss, "reduction"):
        count = _count_of_torch_loss(loss)
        # Only torch's own are known to obey the attribute, so another's mean is left as it is.
        if isinstance(loss, _TorchLoss) or not is_mean:
            loss.reduction = "sum"  # type: ignore[assignment]
            is_mean = False
    task = Task(name, loss, count, None, is_mean, whole_batch, bool(reduction))
    takes_classes = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss)
    if takes_classes or type(loss).__module__ == _TorchLoss.__module__:
        loss.register_forward_pre_hook(_on_logits)
    if takes_classes:
        loss.register_forward_pre_hook(_ClassAxis(-1 if classes_last else None))
    if type(loss) is nn.CrossEntropyLoss:
        task.ignore_index = loss.ignore_index
    return task


def _on_logits(loss: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A forward pre-hook that takes the logits out of what a `transformers` model returns."""
    return getattr(arguments[0], "logits", arguments[0]), *arguments[1:]


class _ClassAxis:
    """A forward pre-hook that moves the class axis of the logits to the second place.

    Language models give `[batch, time, classes]`, and torch's losses want classes second.
    """

    def __init__(self, axis: int | None) -> None:
        """If `axis` is None, the shapes of the first batch have to show it."""
        self.axis = axis

    def __call__(self, loss: nn.Module, arguments: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        logits, targets = arguments
        if logits.ndim <= 2 or targets.is_floating_point():
            return logits, targets
        if self.axis is None:
            classes_second = targets.shape == logits.shape[:1] + logits.shape[2:]
            if classes_second and targets.shape == logits.shape[:-1]:
                raise InputError(
                    f"the model gives {list(logits.shape)} for targets of {list(targets.shape)}, "
                    f"so {type(loss).__name__} cannot tell which axis has the classes. If it is "
                    "the last, use the default task; if the second, a function that calls "
                    "F.cross_entropy with reduction='sum'"
                )
            self.axis = 1 if classes_second else -1
        return logits.movedim(self.axis, 1), targets


def _count_samples(targets: Any) -> int:
    return len(tree_leaves(targets)[0])


def _count_of_torch_loss(loss: Any) -> Callable[[Any], float]:
    """The divisor that the loss's own mean would use."""
    if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
        # The class weights go to the host, because the loaders count targets there.
        weights = None if loss.weight is None else loss.weight.double().cpu()

        def count(targets: Tensor) -> float:
            if targets.is_floating_point():  # Class probabilities.
                return targets[:, 0].numel()
            counted = targets[targets != loss.ignore_index]
            return len(counted) if weights is None else float(weights[counted.cpu()].sum())

        return count
    by_sample = isinstance(loss, nn.MultiLabelMarginLoss | nn.MultiLabelSoftMarginLoss)
    return _count_samples if by_sample or loss.reduction == "batchmean" else torch.numel
