"""`pitstop verify`: checks every byte of a run's checkpoints."""

import json

from launch.commands.arguments import ANY_PLACE, checkpoint_parser
from trainer.utils.output import printable


def main(argv: list[str]) -> int:
    """Verifies the checkpoints, and returns 1 if any is damaged."""
    description = "Check checkpoints against their checksums. Exits 1 on damage. Writes nothing."
    arguments = checkpoint_parser("verify", description, "all", ANY_PLACE).parse_args(argv)
    from trainer.checkpoint.locate import locate

    store, only = locate(arguments.run_dir, arguments.step)
    found = []
    steps: list[int | None] = [*store.steps()] if only is None else [only]
    for step in steps or [None]:
        problems = store.verify(step)
        found.append({"step": step, "ok": not problems, "problems": problems})
        if not arguments.json:
            print(printable(f"step {step}: {'; '.join(problems) or 'sound'}"), flush=True)
    sound = all(result["ok"] for result in found)
    if arguments.json:
        print(json.dumps({"ok": sound, "checkpoints": found}))
    return 0 if sound else 1
