"""Tells from all ranks' readings whether training hangs, and on whose account."""

from collections import Counter
from typing import Any

from launch.supervisor.failures import Failure

Reading = dict[str, Any]


def find_hang(readings: list[Reading]) -> Failure | None:
    """While any rank moves, the others may be waiting for it with good reason."""
    if not readings:
        return None
    idle = min(reading["idle"] for reading in readings)
    frozen = any(reading["frozen"] for reading in readings)
    if not frozen and idle <= max(reading["allowed"] for reading in readings):
        return None
    fewest: dict[str, int] = {}
    for reading in readings:
        for group, count in reading["collectives"].items():
            fewest[group] = min(count, fewest.get(group, count))
    places = Counter(reading["place"] for reading in readings)

    def suspicion(reading: Reading) -> tuple[int, ...]:
        ahead = any(count > fewest[group] for group, count in reading["collectives"].items())
        return (
            reading["frozen"],
            reading["silent"],
            not reading["waiting"],
            # It has not issued a collective that others have.
            not ahead,
            # All wait for each other, as when one has skipped a collective: the odd one out.
            -places[reading["place"]],
            # Else the one that has gone on.
            reading["beats"],
            not reading["in_users_code"],
        )

    culprit = max(readings, key=suspicion)
    if culprit["frozen"] or culprit["silent"]:
        reason = "frozen" if culprit["frozen"] else "not answering"
    else:
        how = "out of step with the others" if culprit["waiting"] else "stuck"
        reason = f"{how} at {culprit['place']}"
    reason = f"hang: {reason}, with no progress for {culprit['idle']:.0f} s"
    return Failure(culprit["rank"], "hang", reason, culprit["step"])
