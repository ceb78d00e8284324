"""Gathers the ranks' step times and sensors on rank 0, which names slow and unhealthy ranks."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from trainer.config.schema.training import HealthConfig
from trainer.data import waiting
from trainer.distributed import devices
from trainer.health import sensors, stragglers
from trainer.health.heartbeat import Heartbeat
from trainer.health.replicas import ReplicaChecker
from trainer.health.rules import Fault
from trainer.strategies.base import Strategy
from trainer.telemetry.reporter import Reporter
from trainer.utils.errors import Corrupted


class HealthMonitor:
    """Watches for stragglers, unhealthy GPUs and corrupted replicas, and paces the steps.

    All ranks call each method together.
    """

    def __init__(
        self,
        config: HealthConfig,
        strategy: Strategy,
        reporter: Reporter,
        heartbeat: Heartbeat,
        hosts: list[str],
    ) -> None:
        self.config = config
        self.strategy = strategy
        self.world = strategy.setup.world
        self.dims = strategy.setup.dims
        self.step_timer = strategy.setup.step_timer
        self.reporter = reporter
        self.heartbeat = heartbeat
        self.hosts = hosts
        uuid = devices.gpu_uuid(self.world.device)
        self.sensors = sensors.Sensors(uuid, self.config, self.world.size)
        self._stragglers = stragglers.Stragglers(self.config.slow_ratio, self.dims.tp)
        self._replicas = ReplicaChecker(self.world)
        # The last step at which the replicas were compared.
        self.compared = 0
        # The energy that all GPUs have used in this attempt, if they report it.
        self.joules: float | None = None
        self._unhealthy: set[int] = set()
        self._pending_gather: Callable[[], torch.Tensor] | None = None
        self._data_sign = waiting.last_sign()
        # This window's wait for data. None before the first step, whose wait is start-up.
        self._waited: float | None = None
        # On rank 0: how much longer others have waited for a store, until the ledger has it.
        self.others_waited = 0.0
        self._worked = 0.0
        self._stuck = False
        self._unwritten: list[np.ndarray] = []
        self._write_at = 0.0
        self._warned = not self.config.governed

    def observe(self, step: int, global_batch: int, last: bool, disturbed: bool) -> None:
        """Sends this rank's own time and sensor readings to rank 0, once in each window of steps.

        A step is `disturbed` if some rank has done more in it than train.
        """
        self._receive(step, last=False)
        waited = self._waited = (
            0 if self._waited is None else self._waited + self.step_timer.data_wait
        )
        if step % stragglers.WINDOW and not last:
            return
        before, self._data_sign = self._data_sign, waiting.last_sign()
        self._waited = 0
        # A wait for a store is no fault of this rank's node.
        reads_a_store = self._data_sign != before
        seconds = self.step_timer.take(with_wait=not reads_a_store)
        latest = self.sensors.latest()
        fault_kind, fault_number = self.sensors.fault or (None, None)
        # The order is that of the columns in `_judge`.
        row = [
            statistics.median(seconds) if seconds and not disturbed else None,
            sum(map(len, self.strategy.batch_split.ranges(global_batch))),
            waited if reads_a_store or not self.world.rank else 0,
            fault_kind,
            fault_number,
            self.sensors.joules,
            *map(latest.get, sensors.FIELDS),
        ]
        self._pending_gather = self.world.gather_numbers_async(
            [math.nan if value is None else value for value in row]
        )
        if last:
            self._receive(step, last)

    def _receive(self, step: int, last: bool) -> None:
        """Completes the gather that was started a step ago, so that no rank waits for it."""
        wait = self._pending_gather
        self._pending_gather = None
        if wait and len(table := wait()):
            self._judge(step, last, *table.numpy().T)

    def _judge(self, step: int, last: bool, *columns: np.ndarray) -> None:
        """Reports new stragglers and faults, from columns that have an entry for each rank."""
        seconds, samples, waits, fault_kinds, fault_numbers, joules, *readings = columns
        self.others_waited += float(waits.max() - waits[0])
        total_joules = sum(joules.tolist())
        if not math.isnan(total_joules):
            self.joules = total_joules
        if not self._stragglers.all_even(seconds):
            ratios = stragglers.ratios(seconds, samples, self.dims.pp, self.dims.tp)
            for rank in self._stragglers.observe(ratios, seconds):
                ratio = round(self._stragglers.slow[rank], 2)
                reason = f"its own work takes {ratio} times as long as the others'"
                self._report_rank("straggler", rank, reason, step=step, ratio=ratio)
        faulty = {rank for rank, kind in enumerate(fault_kinds.tolist()) if kind >= 0}
        for rank in faulty - self._unhealthy:
            fault = Fault(int(fault_kinds[rank]), int(fault_numbers[rank]))
            self._report_rank("unhealthy", rank, f"{fault}; {fault.advice}", step=step)
            self._unhealthy.add(rank)
        self._unwritten.append(seconds)
        if last or time.monotonic() > self._write_at:
            self._write(step, dict(zip(sensors.FIELDS, readings, strict=True)))

    def _report_rank(self, event: str, rank: int, reason: str, **fields: Any) -> None:
        self.reporter.event(event, rank=rank, host=self.hosts[rank], reason=reason, **fields)
        self.reporter.say(f"rank {rank} on {self.hosts[rank]}: {reason}")
        # Under a ceiling, the governor itself slows the warmest GPU.
        if event != "straggler" or not self.config.max_temperature:
            self.heartbeat.unfit = {**self.heartbeat.unfit, str(rank): reason}

    def _write(self, step: int, readings: dict[str, np.ndarray]) -> None:
        columns = {"own_ms": 1e3 * np.mean(self._unwritten, 0)} | readings
        row: dict[str, Any] = {
            name: [None if math.isnan(value) else round(value, 2) for value in column.tolist()]
            for name, column in columns.items()
            if np.isfinite(column).any()
        }
        self.reporter.health({"time": time.time(), "step": step, "ranks": self.world.size} | row)
        self._unwritten = []
        # A row grows with the ranks, and so does the time between two.
        self._write_at = time.monotonic() + max(1, self.world.size / 8)
        if not self._warned and "host_memory_percent" in row:
            self._warned = True
            heat = "celsius" if self.sensors.uuid else "host_celsius"
            for key, sensor in (("power_budget", "watts"), ("max_temperature", heat)):
                if getattr(self.config, key) and sensor not in row:
                    self.reporter.say(f"health.{key} cannot be checked: no sensor shows {sensor}")

    def pause(self, began: float) -> float:
        """Returns the seconds that all ranks rest after the step that `began` then.

        All rest, because a GPU that only waits for the others draws power.
        """
        governor = self.sensors.governor
        self.sensors.stepped = True
        rest = 1 / governor.duty - 1 if governor else 0.0
        if rest and self.world.device.type == "cuda":
            torch.cuda.synchronize()
        # A stall is no work, and must not be rested for.
        took = time.perf_counter() - began - self.step_timer.data_wait
        self._worked = min(took, 2 * self._worked or took)
        seconds, stuck = self.world.all_reduce_max(
            [rest * self._worked, bool(governor and governor.stuck)]
        )
        if stuck and not self._stuck:
            self._stuck = True
            self.reporter.say(
                "resting cannot hold health.power_budget (all GPUs together) or "
                "health.max_temperature; training goes on at a twentieth of its speed"
            )
        return seconds

    def compare_replicas(self, step: int) -> None:
        """Raises `Corrupted`, and records an event, if replicas of the weights differ."""
        if not self.config.checksum_every or step == self.compared:
            return
        try:
            self._replicas.compare(step, self.strategy.weights)
        except Corrupted as error:
            host = None if error.odd is None else self.hosts[error.odd]
            who = {"rank": error.odd, "host": host, "ranks": error.ranks}
            self.reporter.event("corruption", step=step, reason=str(error), **who)
            if error.odd is not None:
                self.heartbeat.unfit = {**self.heartbeat.unfit, str(error.odd): str(error)}
            raise
        self.compared = step
