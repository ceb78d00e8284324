"""Errors that the user sees as one message."""

import contextlib
import difflib
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from trainer.utils.output import printable

# The exit code of a run that has saved after a signal, and is to be started again.
EXIT_INTERRUPTED = 75
_BLAME = "raised in "
DATA_SET = "the data set"


class FatalError(Exception):
    """Training cannot go on, and would fail the same way again."""

    exit_code = 1

    def report(self, clean: Callable[[str], str] = str) -> int:
        """Prints the message, passed through `clean`, to stderr and returns the exit code."""
        print(f"pitstop: error: {printable(clean(str(self)))}", file=sys.stderr, flush=True)
        return self.exit_code


class InputError(FatalError):
    """Bad config or input."""

    exit_code = 2
    # The rank that found it, if it has told the others.
    rank: int | None = None
    # Whether ranks of other nodes have found one too, so that no single node is to blame.
    on_several_nodes = False


class NodeFault(FatalError):
    """This node cannot train, as when it lacks a GPU. Another node could."""


class Unavailable(InputError):
    """A file cannot be reached. Once training has been under way, that is worth waiting for."""


class Stale(Unavailable):
    """A file is no longer what was loaded. Loading the data anew may mend that."""


def changed(file: object) -> Stale:
    """The error for a file that is no longer as it was when the data was loaded."""
    return Stale(f"{file} has changed since this launch began")


class Diverged(FatalError):
    """Training diverged in the steps `first` to `last`. That is fatal if no rollback is left."""

    def __init__(self, message: str, first: int = 0, last: int = 0) -> None:
        super().__init__(message)
        self.first = first
        self.last = last


class Corrupted(Exception):
    """Replicas that should be identical hold different weights.

    `ranks` are those that disagree. `odd` is the rank at fault, if a majority singles one out.
    """

    def __init__(self, step: int, ranks: list[int], odd: int | None) -> None:
        who = f"those of rank {odd} differ" if odd is not None else f"ranks {ranks[:8]} disagree"
        super().__init__(f"the replicas' weights are not the same after step {step}: {who}")
        self.step = step
        self.ranks = ranks
        self.odd = odd


class SaveError(OSError):
    """The run's storage has failed. That is worth waiting for, and trying again."""

    # Says which steps are lost if the run ends here.
    lost = ""


class SaveGivenUp(FatalError):
    """Saves have failed for longer than the run may wait."""


@contextlib.contextmanager
def using_storage(place: object) -> Iterator[None]:
    """Turns an `OSError` in the block into a `SaveError` that names `place`."""
    try:
        yield
    except SaveError:
        raise
    except OSError as error:
        raise SaveError(f"cannot use {place}: {error.strerror or error}") from error


def lost_steps(step: int, saved_step: int) -> str:
    """Says how many steps up to `step` no checkpoint has. It is empty if there are none."""
    if step <= saved_step:
        return ""
    since = f"since the checkpoint of step {saved_step}" if saved_step else "from the start"
    return f"{step - saved_step} step(s) {since} are lost"


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Adds to an exception from the user's own code a note that says whose it is."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, FatalError) and not blame(error):
            error.add_note(f"{_BLAME}{culprit}")
        raise


def blame(error: BaseException) -> str:
    """The note that `blaming` has added to `error`, or an empty string."""
    return next((note for note in getattr(error, "__notes__", ()) if note.startswith(_BLAME)), "")


def was_raised_between_steps(error: BaseException) -> bool:
    """Whether `blaming` has put `error` down to a callback or the data set, and so to no pass."""
    # A loader process sends only the text of its error, which includes the note.
    text = f"{blame(error)}\n{error}"
    return bool(re.search(rf"^{_BLAME}(\w+ of the callback |{DATA_SET}$)", text, re.MULTILINE))


def brief(error: BaseException) -> str:
    """A library's message, on one line."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def suggest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """The tail of a message about an unknown `word`: the nearest choice, else the choices."""
    known = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(word.lower(), known, n=1):
        return f"did you mean {prefix}{known[close[0]]}?"
    names = sorted(known.values())
    if not names:
        return "there is nothing to choose from"
    return f"choose from {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}"


def require_divisor(key: str, value: int, of_key: str, of_value: int) -> None:
    """Refuses a `value` that does not divide `of_value`, and suggests some that do."""
    if of_value % value:
        divisors = [n for n in range(1, min(of_value, 4096) + 1) if of_value % n == 0]
        raise InputError(
            f"{key}={value} does not divide {of_key}={of_value}; use {nearest(value, divisors)}"
        )


def nearest(value: int, choices: list[int]) -> str:
    """The three choices nearest to `value`, as text such as `1, 2 or 4`."""
    return either(sorted(sorted(choices, key=lambda n: abs(n - value))[:3]))


def either(choices: list[Any]) -> str:
    """Joins the choices into text such as `a, b or c`."""
    *rest, last = map(str, choices)
    return f"{', '.join(rest)} or {last}" if rest else last
