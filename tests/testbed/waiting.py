"""Waits for a condition. Ranks use it too, so it imports neither pytest nor the launcher."""

import time


def until(condition, seconds=180, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return value
