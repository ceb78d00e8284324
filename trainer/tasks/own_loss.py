"""The loss that a `transformers` model computes itself, when it is given labels."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from trainer.data import IGNORE
from trainer.tasks.task import Task
from trainer.utils.errors import InputError


class OwnLoss:
    """A task that hands the model its targets, and knows what the model's mean divides by."""

    def __init__(self, model: Any, global_batch: int, shifts: bool, keys: list[str]) -> None:
        """The targets go under each of `keys`. A model that `shifts` them ignores the first."""
        settings = model.config
        tuning = getattr(model, "active_peft_config", None)
        # peft's virtual tokens, unless they are only in the cache, predict the first label too.
        prompted = tuning and tuning.is_prompt_learning and tuning.peft_type != "PREFIX_TUNING"
        self._first = int(shifts and not prompted)
        self._keys = keys
        self._ignored = getattr(settings, "semantic_loss_ignore_index", IGNORE)
        self._ctc_reduction = getattr(settings, "ctc_loss_reduction", None)
        self._global_batch = global_batch

    def as_task(self) -> Task:
        """Itself, as strategies take it."""
        is_mean = self._ctc_reduction != "sum"
        task = Task("the model's own loss", self.loss, self.count, self, is_mean, declared=True)
        task.is_built_in = True
        return task

    def forward(self, model: nn.Module, inputs: Any, targets: Any) -> tuple[Tensor, Any]:
        """The model's loss, and in evaluation its logits."""
        labels = targets if isinstance(targets, Mapping) else dict.fromkeys(self._keys, targets)
        if isinstance(inputs, Mapping):
            outputs = model(**inputs, **labels)
        else:
            outputs = model(*inputs if isinstance(inputs, tuple | list) else [inputs], **labels)
        loss = outputs[0] if isinstance(outputs, tuple) else getattr(outputs, "loss", None)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError(
                f"{type(model).__name__} computes no loss from these samples and their labels; "
                "name one, such as task._target_=torch.nn.CrossEntropyLoss"
            )
        return loss.reshape(()), None if model.training else getattr(outputs, "logits", None)

    def loss(self, outputs: tuple[Tensor, Any], targets: Any) -> Tensor:
        """What the model has computed."""
        return outputs[0]

    def count(self, targets: Any) -> float:
        """The targets that are not ignored if they are classes, and else the samples."""
        if self._are_classes(targets):
            return int((targets[..., self._first :] != self._ignored).sum())
        samples = len(targets if isinstance(targets, list) else tree_leaves(targets)[0])
        # A whole batch then counts as 1, so that its loss stays the model's sum.
        return samples / self._global_batch if self._ctc_reduction == "sum" else samples

    def correct(self, outputs: tuple[Tensor, Any], targets: Any) -> Tensor | None:
        """How many targets have the largest logit, or None if they have no row of logits each."""
        logits = outputs[1]
        if not (self._are_classes(targets) and isinstance(logits, Tensor)):
            return None
        if logits.shape[:-1].numel() != targets.numel():
            return None
        chosen = logits.argmax(-1).view_as(targets).roll(self._first, -1)
        return (chosen == targets)[..., self._first :].sum()

    def _are_classes(self, targets: Any) -> bool:
        is_whole = isinstance(targets, Tensor) and not targets.is_floating_point()
        return is_whole and not self._ctc_reduction
