"""Exports a checkpoint: as one safetensors file, or as a folder that `transformers` loads."""

from pathlib import Path
from typing import NamedTuple

from trainer.checkpoint import writing
from trainer.checkpoint.export import hf_files, lora
from trainer.checkpoint.export.weights import write_safetensors
from trainer.checkpoint.format import DCP_METADATA
from trainer.checkpoint.locate import Step, locate
from trainer.config.tree import section_from
from trainer.data import hub
from trainer.distributed.devices import DTYPES
from trainer.run.directory import RunDir
from trainer.utils.errors import FatalError, InputError
from trainer.utils.files import require_writable


class Exported(NamedTuple):
    """What an export has written. The fields are those of `pitstop export --json`."""

    path: str
    step: int
    tensors: int


def export_checkpoint(
    place: str, step: Step, output: Path | None, dtype: str, adapter: bool = False
) -> Exported:
    """Exports from `place`, a run or a folder of checkpoints, into a file or a folder."""
    store, step = locate(place, step)
    checkpoint = store.open(step).averaged()
    model_section = checkpoint.manifest.config["model"]
    is_hf = model_section.get("name") == "hf" and "_target_" not in model_section
    hf_config = section_from("model", model_section) if is_hf else None
    run = RunDir(place if RunDir(place).exists() else "")
    commits = run.hub_commits() if RunDir(place).exists() else {}
    hub.pin(commits)
    if adapter:
        lora.require_separable(checkpoint, hf_config)
    usual = run.adapter_export if adapter else run.hf_export if hf_config else run.path
    output = (output or usual).expanduser()
    if whole_folder := output.suffix != ".safetensors":
        output /= lora.WEIGHTS if adapter else "model.safetensors"
    if hf_config and output.parent.resolve() == Path(hf_config.path).expanduser().resolve():
        raise InputError(f"{output.parent} holds the model that the run began from; name another")
    require_writable("--output", output.parent)
    if output.is_dir():
        raise InputError(f"--output={output} is a folder; name a file, or another folder")
    try:
        if adapter and hf_config:
            output.parent.mkdir(parents=True, exist_ok=True)
            tensors = lora.write_adapter(checkpoint, hf_config, output, DTYPES[dtype])
            if whole_folder:
                lora.write_settings(checkpoint, hf_config, commits, output.parent)
            return Exported(str(output), checkpoint.progress.step, tensors)
        weights = lora.with_base(checkpoint, hf_config) if hf_config else checkpoint
        adapters = hf_config and hf_files.adapters(hf_config, checkpoint.manifest)
        output.parent.mkdir(parents=True, exist_ok=True)
        tensors = write_safetensors(weights, output, DTYPES[dtype], adapters)
        if hf_config and whole_folder:
            hf_files.finish(hf_config, checkpoint.manifest, output, DTYPES[dtype])
    except OSError as error:
        raise FatalError(f"cannot export to {output}: {error.strerror or error}") from None
    return Exported(str(output), checkpoint.progress.step, tensors)


def add_dcp_metadata(place: str, step: Step) -> Exported:
    """Gives a checkpoint the file by which stock DCP reads it, if it was too large to get one."""
    store, step = locate(place, step)
    checkpoint = store.open(step)
    if DCP_METADATA not in checkpoint.manifest.checksums:
        tables = {rank: checkpoint.table(rank) for rank in checkpoint.files}
        content = writing.dcp_metadata(checkpoint.catalog, checkpoint.files, tables)
        store.storage.put(f"{checkpoint.folder.name}/{DCP_METADATA}", content)
    return Exported(checkpoint.name, checkpoint.progress.step, len(checkpoint.tensors))
