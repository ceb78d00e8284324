"""Reads one GPU through NVML, in watts, joules and GiB, and sets its power limit."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pynvml as nvml

_MAX_EVENTS = 100


@dataclass
class GpuReading:
    """A GPU's sensors and error counters at one moment. What cannot be read is None."""

    watts: float | None = None
    joules: float | None = None
    celsius: float | None = None
    clock_mhz: float | None = None
    memory_gib: float | None = None
    # Memory errors since the driver was loaded.
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    # NVML's bits for why the clock is down.
    throttle: int | None = None
    # The driver's error codes since the last reading.
    xids: list[int] = field(default_factory=list)
    lost: bool = False


class Gpu:
    """One GPU's handle in NVML.

    It is found by UUID, since NVML numbers devices unlike CUDA. Without a driver it reads nothing.
    """

    def __init__(self, uuid: str) -> None:
        self.uuid = uuid
        self._lost = False
        self._handle = None
        self._events = None
        with contextlib.suppress(nvml.NVMLError):
            nvml.nvmlInit()
            self._handle = nvml.nvmlDeviceGetHandleByUUID(uuid)
            events = nvml.nvmlEventSetCreate()
            nvml.nvmlDeviceRegisterEvents(self._handle, nvml.nvmlEventTypeXidCriticalError, events)
            self._events = events

    def close(self) -> None:
        """Frees the set of events, for a process that goes on."""
        with contextlib.suppress(nvml.NVMLError):
            if self._events is not None:
                nvml.nvmlEventSetFree(self._events)

    def _query(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls an NVML function on this GPU, or returns None if that fails."""
        try:
            return None if self._handle is None else function(self._handle, *arguments)
        except nvml.NVMLError as error:
            self._lost = self._lost or error.value == nvml.NVML_ERROR_GPU_IS_LOST
            return None

    def _newest(self, names: tuple[str, str], *arguments: Any) -> Any:
        """Queries by a getter's present name, or by the deprecated one that older drivers have."""
        functions = filter(None, (getattr(nvml, f"nvmlDeviceGet{name}", None) for name in names))
        values = (self._query(function, *arguments) for function in functions)
        return next((value for value in values if value is not None), None)

    def read(self) -> GpuReading:
        """Reads all sensors, and takes the Xid errors that have come since the last reading."""
        query = self._query
        errors = nvml.nvmlDeviceGetTotalEccErrors
        memory = query(nvml.nvmlDeviceGetMemoryInfo)
        rows = query(nvml.nvmlDeviceGetRemappedRows)
        remap_pending = None
        remap_failed = None
        if rows:
            _, _, remap_pending, remap_failed = map(bool, rows)
        throttle = self._newest(("CurrentClocksEventReasons", "CurrentClocksThrottleReasons"))
        return GpuReading(
            watts=_from_milli(query(nvml.nvmlDeviceGetPowerUsage)),
            joules=_from_milli(query(nvml.nvmlDeviceGetTotalEnergyConsumption)),
            celsius=self._newest(("TemperatureV", "Temperature"), nvml.NVML_TEMPERATURE_GPU),
            clock_mhz=query(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM),
            memory_gib=memory.used / 2**30 if memory else None,
            ecc_corrected=query(
                errors, nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_VOLATILE_ECC
            ),
            ecc_uncorrected=query(
                errors, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
            ),
            remap_pending=remap_pending,
            remap_failed=remap_failed,
            throttle=throttle,
            xids=self._xids(),
            lost=self._lost,
        )

    def _xids(self) -> list[int]:
        xids: list[int] = []
        with contextlib.suppress(nvml.NVMLError):  # A timeout says that there are no more.
            while self._events is not None and len(xids) < _MAX_EVENTS:
                xids.append(nvml.nvmlEventSetWait(self._events, 0).eventData)
        return xids

    def driver(self) -> str | None:
        """Returns the driver's version, or None if it cannot be read."""
        return self._query(lambda _: nvml.nvmlSystemGetDriverVersion())

    def power_limits(self) -> tuple[float, float] | None:
        """Returns the lowest power limit that the GPU takes and the present one, in watts."""
        bounds = self._query(nvml.nvmlDeviceGetPowerManagementLimitConstraints)
        present = self._query(nvml.nvmlDeviceGetPowerManagementLimit)
        if not bounds or not present:
            return None
        lowest, _ = bounds
        return lowest / 1e3, present / 1e3

    def limit_power(self, watts: float) -> bool:
        """Sets the power limit, and returns whether that was permitted. It usually needs root."""

        def set_limit(handle: Any) -> bool:
            nvml.nvmlDeviceSetPowerManagementLimit(handle, round(watts * 1e3))
            return True

        return bool(self._query(set_limit))


def _from_milli(value: int | None) -> float | None:
    return None if value is None else value / 1e3
