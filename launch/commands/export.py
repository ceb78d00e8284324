"""`pitstop export`: writes a checkpoint's weights as safetensors."""

import json
from pathlib import Path

from launch.commands.arguments import ANY_PLACE, checkpoint_parser
from trainer.utils.errors import InputError
from trainer.utils.output import printable


def main(argv: list[str]) -> int:
    """Exports the checkpoint's weights, and prints where they went."""
    parser = checkpoint_parser(
        "export",
        "Write a checkpoint's weights as safetensors; for model=hf, a folder for transformers.",
        place=ANY_PLACE,
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="model.path or data.tokenizer, if they have moved",
    )
    parser.add_argument(
        "--output", "-o", type=Path, help="a file or a folder (default: RUN_DIR, or RUN_DIR/hf)"
    )
    parser.add_argument(
        "--dtype", choices=["fp32", "bf16", "fp16"], default="fp32", help="(default: fp32)"
    )
    parser.add_argument(
        "--adapter",
        action="store_true",
        help="write only the LoRA adapters, as a folder for peft (default: RUN_DIR/adapter)",
    )
    parser.add_argument(
        "--dcp",
        action="store_true",
        help="write no weights, and make the checkpoint itself readable by stock DCP",
    )
    arguments = parser.parse_intermixed_args(argv)
    others = (arguments.output, arguments.adapter, arguments.overrides, arguments.dtype != "fp32")
    if arguments.dcp and any(others):
        raise InputError("--dcp leaves the weights where they are; drop the other options")
    from trainer.checkpoint.export import add_dcp_metadata, export_checkpoint

    if arguments.dcp:
        done = add_dcp_metadata(arguments.run_dir, arguments.step)
        line = f"stock DCP can read the {done.tensors} tensors in {done.path}"
    else:
        done = export_checkpoint(
            arguments.run_dir,
            arguments.step,
            arguments.output,
            arguments.dtype,
            arguments.adapter,
            arguments.overrides,
        )
        line = f"wrote {done.tensors} tensors of step {done.step} to {done.path}"
    print(json.dumps(done._asdict()) if arguments.json else printable(line))
    return 0
