"""How far two loss curves may lie apart, for `pitstop parity` and `pitstop drill`."""

import math


def rounding_tolerance(fp32: bool) -> float:
    """The `gap` that rounding explains in a run's first steps, in fp32 or else in 16 bits."""
    return 1e-5 if fp32 else 2e-2


def gap(reference: float, other: float) -> float:
    """The difference of two values. It is relative above 1, and infinite if one is not finite."""
    found = abs(reference - other) / max(1, abs(reference))
    return found if math.isfinite(found) else math.inf
