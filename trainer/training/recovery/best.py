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
        self._best = [config.best_sign * score.value for score in earlier[: config.keep_best]]
        self._checked = False

    def wants(self, scores: Row) -> bool:
        """Whether a step with these `scores` is saved: an evaluated one, or one of the best."""
        if not self.config.keep_best:
            return False
        value = self.config.best_sign * scores.get(self.config.best_metric, math.nan)
        before = self._best
        if math.isfinite(value):
            self._best = sorted([*before, value])[: self.config.keep_best]
        return self._best != before or has_evaluation(scores)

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
