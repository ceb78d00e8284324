"""The `pitstop` command. A subcommand is imported only when it runs, so `--help` is quick."""

import importlib
import importlib.metadata
import os
import signal
import sys

from trainer.utils.errors import FatalError, InputError, suggest
from trainer.utils.textfile import print_in_utf8

_COMMANDS = {
    "train": "train under the supervisor; the same run.dir again resumes",
    "prepare": "download, check and tokenise the data ahead of time",
    "plan": "rank layouts for a cluster, and rehearse the best",
    "submit": "check a config and queue it on Slurm or Kubernetes",
    "exec": "supervise a training script of your own",
    "status": "show how a run and its job stand",
    "stop": "make a run save and end",
    "report": "write one HTML page about a run, or several",
    "doctor": "check nodes, network and storage",
    "parity": "compare a layout with one process, step by step",
    "drill": "kill ranks and nodes in a short run, and check the recovery",
    "eval": "score a run's checkpoint on the validation split",
    "sample": "generate text with a run's checkpoint",
    "verify": "check every byte of a run's checkpoints",
    "export": "write a checkpoint's weights as safetensors",
}


def main(argv: list[str] | None = None) -> int:
    """Runs the subcommand that `argv` names, and returns the exit code."""
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name.startswith(("--local-rank=", "--local_rank=")) and rest:
        return main(rest)
    if name in ("-h", "--help"):
        print(_usage())
        return 0
    if name == "--version":
        print(importlib.metadata.version("pitstop"))
        return 0
    try:
        if name not in _COMMANDS:
            raise InputError(f"unknown command {name}; {suggest(name, _COMMANDS)}")
        print_in_utf8()
        code = importlib.import_module(f"launch.commands.{name}").main(rest)
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # As after `| head`. Python would fail once more, flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    # Outside the ranks, an OSError is a storage fault and not a bug.
    except (FatalError, OSError) as error:
        from trainer.config.secrets import scrub

        return (error if isinstance(error, FatalError) else FatalError(error)).report(scrub)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _usage() -> str:
    commands = [f"  {name:8}{summary}" for name, summary in _COMMANDS.items()]
    return "\n".join(
        [
            "usage: pitstop COMMAND [ARGUMENTS]\n",
            "Distributed training for PyTorch.\n\ncommands:",
            *commands,
            "\nEach command has --help. To see it work: pitstop train experiment=demo",
        ]
    )
