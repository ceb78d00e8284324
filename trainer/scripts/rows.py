"""Turns what a script's ranks log into the rows of `metrics.jsonl`."""

import math
import numbers
import re
import statistics
import time
from typing import Any

from torch import Tensor

from trainer.distributed.world import World
from trainer.run.records import Row
from trainer.telemetry.reporter import Reporter
from trainer.utils.errors import InputError

_TAKEN = ("step", "time", "world_size", "attempt", "samples_per_s")
_LOSS = re.compile(r"(val_)?loss($|[_/])")


def is_number(value: Any) -> bool:
    """Whether it is a number, or a tensor or array of one."""
    is_array = hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1
    return isinstance(value, numbers.Real) or is_array


def checked(values: dict[str, Any]) -> Row:
    """A copy of what `run.log` has been given. It waits for no GPU."""
    for name, value in values.items():
        if name in _TAKEN:
            raise InputError(f"run.log({name}=...): that name is taken; choose another")
        if not is_number(value):
            raise InputError(f"run.log({name}=...) takes one number, not {value!r:.80}")
    return {k: v.detach().clone() if isinstance(v, Tensor) else v for k, v in values.items()}


def loggable(values: dict[str, Any]) -> Row:
    """Those of a framework's metrics that a row can hold."""
    return checked({k: v for k, v in values.items() if k not in _TAKEN and is_number(v)})


class Rows:
    """Keeps a rank's values until the ranks write their rows together."""

    def __init__(self, world: World, reporter: Reporter) -> None:
        self.world = world
        self.reporter = reporter
        # Of the step under way: the values that are written only if that is due, and the others.
        self.frequent: Row = {}
        self.rare: Row = {}
        self._before: set[str] | None = None
        self._waiting: dict[int, Row] = {}

    def end_step(self, step: int, ours: Row | None) -> None:
        """Takes our own values if the step's row is due.

        A value that the step before did not have, such as an evaluation's, is always written.
        """
        before = self.frequent.keys() if self._before is None else self._before
        values = {
            name: value
            for name, value in self.frequent.items()
            if ours or name not in before or name.startswith("val_")
        }
        if row := values | self.rare | (ours or {}):
            self._waiting[step] = {"step": step, "time": time.time()} | row
        self._before = set(self.frequent)
        self.frequent = {}
        self.rare = {}

    def flush(self) -> dict[int, Row]:
        """Writes the rows that wait, and returns them on rank 0. All ranks call it together."""
        own = [_numbers(row) for row in self._waiting.values()]
        self._waiting = {}
        by_step: dict[int, list[Row]] = {}
        for rows in self.world.gather_object(own):
            for row in rows:
                by_step.setdefault(row["step"], []).append(row)
        merged = {step: _merged(by_step[step]) for step in sorted(by_step)}
        for row in merged.values():
            self.reporter.row(row)
        return merged

    def write_alone(self, step: int, values: Row) -> None:
        """Writes rank 0's values at once, as the other ranks may not come this way."""
        if values:
            self.reporter.row({"step": step, "time": time.time()} | _numbers(values))


def _numbers(row: Row) -> Row:
    return {name: value.item() if hasattr(value, "item") else value for name, value in row.items()}


def _merged(rows: list[Row]) -> Row:
    """A loss is the mean over the ranks that have it, and any other value the lowest rank's."""
    merged: Row = {}
    for row in rows:
        merged = merged | row | merged
    for name in filter(_LOSS.match, merged):
        losses = [row[name] for row in rows if name in row]
        merged[name] = statistics.fmean(losses) if math.isfinite(sum(losses)) else math.nan
    return merged
