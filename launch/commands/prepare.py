"""`pitstop prepare`: does ahead of time what a run would do at its first start."""

import json

from launch.commands.arguments import config_parser
from trainer.config.arguments import config_sources
from trainer.config.compose import compose
from trainer.config.schema.model import HFModelConfig
from trainer.utils.output import printable


def main(argv: list[str]) -> int:
    """Fills the caches with the config's data and model, and prints a summary of the data."""
    parser = config_parser(
        "prepare",
        description="Download, check and tokenise what a config needs. "
        "Several of these on one cache share the work.",
    )
    arguments = parser.parse_intermixed_args(argv)
    config = compose(arguments.overrides, *config_sources(arguments))
    from trainer.data import classes, preview
    from trainer.data.formats import registry
    from trainer.training.setup import components

    data = registry.load(config)
    if isinstance(config.model, HFModelConfig):
        components.build_model(config.model, data.info, config.train.seed)
    found = {
        "train_samples": len(data.train),
        "val_samples": sum(map(len, data.val_sets.values())),
        "steps_per_epoch": len(data.train) / config.train.global_batch,
        "class_counts": classes.listing(data),
        "skipped": data.skipped,
        "notes": data.notes,
        "sample": preview.first_sample(data),
        **{
            key: getattr(data.info, key)
            for key in ("shape", "vocab_size", "classes", "fingerprint")
        },
    }
    samples = f"{found['val_samples']:,} validation samples of shape {found['shape']}"
    summary = f"a training stream and {samples}"
    if len(data.train):
        epoch = f"an epoch is {found['steps_per_epoch']:,.1f} steps"
        summary = f"{found['train_samples']:,} training and {samples}; {epoch}"
    shown = classes.describe(data)
    if found["sample"]:
        shown.append(f"the first sample, with its targets in [[ ]]: {found['sample']}")
    text = printable("\n".join([*data.notes, *shown, summary]))
    print(json.dumps(found) if arguments.json else text)
    return 0
