"""A loader or an iterable data set that a script has attached, and reads by itself."""

from collections.abc import Iterable
from typing import Any

from trainer.data.iterables.cursor import require_repeatable
from trainer.data.iterables.states import forget_loaded, has_hidden_buffer
from trainer.scripts.objects import Attached
from trainer.scripts.witness import reads_again
from trainer.utils.errors import InputError

_END = object()


class OwnLoaders:
    """Mends or refuses what their own `load_state_dict` would get wrong."""

    def __init__(self, attached: list[Attached]) -> None:
        self._all = [a for a in attached if isinstance(a.object, Iterable) and not a.is_module]
        # Those whose restored epoch has been found to be over.
        self._ended: list[Attached] = []

    def check(self) -> None:
        """Refuses those whose resume would repeat or skip samples."""
        for one in filter(lambda one: has_hidden_buffer(one.object), self._all):
            raise InputError(
                f"attach cannot restore {one.name}: the shuffle buffer of `datasets` is not in its "
                "state, so a resume would lose samples; give the data set to run.batches instead"
            )
        for one in filter(lambda one: reads_again(one.object), self._all):
            require_repeatable(one.object.dataset)

    def end_epochs(self, source: str) -> bool:
        """Lets the next iter() of a torchdata loader begin anew, if its restored epoch is over.

        `zip(run.steps(n), loader)` never asks for the batch after the last, so the loader does not
        know that, and would give an empty epoch. It returns whether there is such a loader.
        """
        for one in self._all:
            loader: Any = one.object
            if getattr(loader, "next_iter_state", None) is None:
                continue  # It is none of torchdata's, or the script has its iterator already.
            if next(iter(loader), _END) is _END:
                self._ended.append(one)
                forget_loaded(loader)
            else:
                one.load(source)
        return bool(self._ended)

    def settle(self, source: str) -> bool:
        """Just before the first step: whether the script has begun such an epoch."""
        # A script that has not is going to find the epoch's end by itself.
        waiting = [one for one in self._ended if one.object._iterator._finished]
        has_begun = len(waiting) < len(self._ended)
        self._ended = []
        for one in waiting:
            one.load(source)
        for one in self._all:
            # torchdata's loader makes its iterator when it is next used, and draws a seed for that.
            one.object.state_dict()
        return has_begun

    def after_first_step(self) -> None:
        """Keeps later epochs from beginning at the restored place."""
        for one in self._all:
            forget_loaded(one.object)
