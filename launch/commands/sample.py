"""`pitstop sample`: continues a text with a checkpoint."""

import argparse
import json
import sys

from launch.commands.arguments import inference_parser
from trainer.run.directory import RunDir
from trainer.utils.output import printable


def main(argv: list[str]) -> int:
    """Prints the text that the checkpoint generates from the prompt."""
    parser = inference_parser("sample", "Continue a text with a checkpoint.")
    parser.add_argument("--prompt", default="\n", help="the text so far (default: a newline)")
    parser.add_argument("--tokens", type=int, default=400, help="how many to add (default: 400)")
    parser.add_argument(
        "--temperature", type=float, default=0.8, help="0 takes the likeliest (default: 0.8)"
    )
    parser.add_argument(
        "--top-k", type=int, default=50, help="draw from so many; 0 for all (default: 50)"
    )
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    parser.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="put the prompt into the chat template (default: if the run trained on chats)",
    )
    arguments = vars(parser.parse_intermixed_args(argv))
    RunDir(arguments["run_dir"]).identity()
    from trainer.training import inference

    as_json = arguments.pop("json")
    text = inference.sample(**arguments)
    shown = printable(text) if sys.stdout.isatty() else text
    print(json.dumps({"text": text}) if as_json else shown)
    return 0
