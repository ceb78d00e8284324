"""`python -m testbed.simulation FIRST COUNT` plays those seeds, and explains what fails."""

import sys
from collections import defaultdict

from testbed.simulation import Simulator
from testbed.simulation.schedules import draw

first, count = map(int, sys.argv[1:])
failed = defaultdict(list)
with Simulator() as simulator:
    for seed in range(first, first + count):
        if broken := simulator.play(draw(seed)):
            failed[broken[0]].append(seed)
            if len(failed[broken[0]]) == 1:
                print(simulator.explain(draw(seed)), end="\n\n", flush=True)
for guarantee, seeds in failed.items():
    print(f"{len(seeds)} schedules break '{guarantee}', such as {seeds[:10]}")
print(f"{count - sum(map(len, failed.values()))} of {count} schedules pass")
sys.exit(bool(failed))
