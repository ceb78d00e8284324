"""Follows `checkpoint.best_metric` while a run trains."""

import math

from trainer.config.schema.training import CheckpointConfig
from trainer.run.best import Score
from trainer.run.records import Row, has_evaluation
from trainer.utils.errors import suggest


class BestSteps:
    """Says which steps `checkpoint.keep_best` has to save. It is the same on all ranks."""

    def __init__(self, config: CheckpointConfig, earlier: list[Score]) -> None:
        self.config = config
        # The signed values of the best steps, by step.
        self._best = {s.step: config.best_sign * s.value for s in earlier[: config.keep_best]}
        self._checked = False

    def __contains__(self, step: int) -> bool:
        return step in self._best

    def add(self, step: int, scores: Row) -> None:
        """Ranks `step`, if its `scores` have the metric. Of equal steps, the earlier is better."""
        value = self.config.best_sign * scores.get(self.config.best_metric, math.nan)
        if self.config.keep_best and math.isfinite(value):
            ranked = sorted((self._best | {step: value}).items(), key=lambda item: item[::-1])
            self._best = dict(ranked[: self.config.keep_best])

    def scores(self, step: int) -> Row:
        """The metric of `step`, if that is among the best."""
        config = self.config
        return {config.best_metric: config.best_sign * self._best[step]} if step in self else {}

    def complaint(self, scores: Row) -> str | None:
        """Once, at the first step that should have logged the metric: a line if it has not."""
        metric = self.config.best_metric
        expected = has_evaluation(scores) if metric.startswith("val_") else "loss" in scores
        if self._checked or not (expected or metric in scores):
            return None
        self._checked = True
        if metric in scores:
            return None
        return f"checkpoint.best_metric={metric} has not been logged; {suggest(metric, scores)}"
