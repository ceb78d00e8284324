"""What several commands' command lines have in common."""

import argparse

from trainer.config.arguments import Parser, add_config_arguments
from trainer.config.tree import COMMAND_SECTIONS, SECTIONS
from trainer.utils.errors import InputError

# The help for RUN_DIR in commands that also take checkpoints without a run.
ANY_PLACE = "or a checkpoint, or a folder or s3:// URL of them"
_JSON_HELP = "print one JSON object"


def add_json_argument(parser: Parser, help_text: str = _JSON_HELP) -> None:
    """Adds the `--json` flag."""
    parser.add_argument("--json", action="store_true", help=help_text)


def config_parser(
    command: str, description: str, usage: str | None = None, json_help: str | None = _JSON_HELP
) -> Parser:
    """Returns a parser that takes a config, and `--json` unless `json_help` is None."""
    parser = Parser(prog=f"pitstop {command}", usage=usage, description=description)
    add_config_arguments(parser)
    if json_help is not None:
        add_json_argument(parser, json_help)
    return parser


def run_parser(command: str, description: str) -> Parser:
    """Returns a parser that takes a run directory and the namespace of its job."""
    parser = Parser(prog=f"pitstop {command}", description=description)
    parser.add_argument("run_dir", metavar="RUN_DIR", help="on Kubernetes, as the pods see it")
    parser.add_argument("--namespace", "-n", help="of its Job, if this machine lacks the volume")
    return parser


def checkpoint_parser(
    command: str, description: str, step: str = "the newest", place: str | None = None
) -> Parser:
    """Returns a parser that takes a run directory, `--step` and `--json`.

    `step` describes the default step in the help, and `place` is the help for RUN_DIR.
    """
    parser = Parser(prog=f"pitstop {command}", description=description)
    parser.add_argument("run_dir", metavar="RUN_DIR", help=place)
    parser.add_argument(
        "--step", type=_step, help=f"which checkpoint: a number or best (default: {step})"
    )
    add_json_argument(parser)
    return parser


def split_command(parser: Parser, argv: list[str]) -> tuple[argparse.Namespace, list[str] | None]:
    """Returns the parsed arguments, and the user's command behind `--` if there is one."""
    from trainer.config.overrides import parse  # Hydra would double the time of `status`.

    if "--" not in argv:
        return parser.parse_intermixed_args(argv), None
    arguments = parser.parse_intermixed_args(argv[: argv.index("--")])
    for key in (parse(text).key for text in arguments.overrides):
        if (section := key.partition(".")[0]) in SECTIONS and section not in COMMAND_SECTIONS:
            raise InputError(
                f"{key} does not apply to a command of your own, "
                f"which takes only the keys of {', '.join(COMMAND_SECTIONS)}"
            )
    if not (command := argv[argv.index("--") + 1 :]):
        raise InputError("no command follows --")
    return arguments, command


def inference_parser(command: str, description: str) -> Parser:
    """Returns a parser for a command that loads a run's weights and overrides its config."""
    parser = checkpoint_parser(command, description)
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="changes to the run's stored config"
    )
    return parser


def _step(text: str) -> int | str:
    if text != "best" and not text.removeprefix("-").isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is neither a number nor best")
    return text if text == "best" else int(text)
