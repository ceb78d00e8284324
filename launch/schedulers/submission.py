"""Checks a config, and freezes it into the command that a job runs on each node."""

import itertools
from dataclasses import replace
from pathlib import Path

from launch.schedulers.jobs import Scheduler, Submission
from launch.schedulers.lookup import SCHEDULERS
from launch.schedulers.tools import require_program
from trainer.config.compose import partial_config, training_config
from trainer.config.frozen import freeze
from trainer.config.overrides import Override
from trainer.config.schema import CommandConfig, Config
from trainer.config.schema.custom import Custom
from trainer.config.schema.data import HFDataConfig, MixtureConfig
from trainer.config.schema.hardware import HardwareConfig
from trainer.config.schema.placement import PlacementConfig, RunConfig
from trainer.config.schema.strategy import DeepSpeedConfig
from trainer.config.secrets import scrub
from trainer.config.tree import Tree, flatten, mixture_sources
from trainer.distributed.rank_counts import node_counts
from trainer.run.directory import new_name
from trainer.utils import urls
from trainer.utils.errors import InputError

# Linux takes 128 KiB in one argument, and Kubernetes 256 KiB in the record of an `apply`.
_LONGEST_COMMAND = 100_000


def prepare(name: str, tree: Tree, command: list[str] | None, doctor: bool) -> Submission:
    """Checks a config for the scheduler `name`, and returns what its job will run.

    That is training, or else the user's `command` or the doctor.
    """
    scheduler = SCHEDULERS[name]
    if doctor and command:
        raise InputError("--doctor takes no command")
    if not isinstance(run := tree.get("run"), dict) or not run.get("dir"):
        Override("run.dir", new_name()).apply(tree)

    _ask_for_planned_gpus(name, tree)

    def resolve(tree: Tree) -> PlacementConfig:
        kind = CommandConfig if command else PlacementConfig
        config = partial_config(tree, kind) if command or doctor else training_config(tree)
        on_cpu = isinstance(config, Config) and config.train.device == "cpu"
        # The rank count is fixed here, so that a node that has lost a GPU fails, not the others.
        nproc = config.launch.nproc or None
        if not nproc and not on_cpu:
            nproc = scheduler.gpus(config) or None
        launch = replace(config.launch, nproc=nproc)
        return replace(config, run=RunConfig(scheduler.run_dir(config)), launch=launch)

    config, sections = freeze(tree, resolve)
    if isinstance(config, Config):
        _check_layout(config, name, scheduler)
    # The script or manifest has the scheduler's section already. A command needs its time to save.
    lines = [line for key, line in sections.items() if key not in SCHEDULERS]
    if command and (seconds := getattr(config, name).save_seconds):
        lines.append(f"{name}: {{save_seconds: {seconds}}}")
    frozen = [word for line in lines for word in ("--frozen", line)]
    if command:
        words = ["exec", *frozen, "--", *command]
    elif doctor:
        words = ["doctor", *frozen, *(["train.device=cuda"] if scheduler.gpus(config) else [])]
    else:
        words = ["train", *frozen]
    if sum(map(len, words)) > _LONGEST_COMMAND:
        raise InputError(
            f"the config is longer than {_LONGEST_COMMAND:,} characters, a job's limit"
        )
    for word, after in itertools.pairwise([*(command or []), ""]):
        texts = [word, f"{word}={after}" if word.startswith("-") and after[:1] != "-" else ""]
        if any(scrub(text) != text for text in texts):
            raise InputError(
                f"the command holds a secret at {scrub(word).partition('=')[0]}, which would be "
                "stored with the job; let the script read it from a variable"
            )
    return Submission(config, words)


def _ask_for_planned_gpus(name: str, tree: Tree) -> None:
    """Sets the job's nodes and GPUs from the `cluster` section, where the user has not."""
    given = {key: value for key, value in flatten(tree).items() if value is not None}
    kind = given.get("cluster.gpu")
    nodes = given.get("launch.nodes")
    most = given.get(
        f"{name}.gpus", given.get("cluster.gpus_per_node", HardwareConfig.gpus_per_node)
    )
    per_node = given.get("launch.nproc", most)
    total = given.get("cluster.gpus")
    valid_numbers = all(type(n) is int and n > 0 for n in (per_node, nodes or 1, total or 1))
    if (
        not (valid_numbers and (kind or total))
        or kind == "CPU"
        or given.get("train.device") == "cpu"
    ):
        return
    if total and not nodes:  # A given number of nodes wins, as for a short trial of a recipe.
        per_node = per_node if f"{name}.gpus" in given else min(per_node, total)
        if total % per_node:
            raise InputError(
                f"cluster.gpus={total} does not fill nodes of {per_node}; set launch.nodes"
            )
        Override("launch.nodes", total // per_node).apply(tree)
    if f"{name}.gpus" not in given:
        Override(f"{name}.gpus", min(per_node, total or per_node)).apply(tree)


def _check_layout(config: Config, name: str, scheduler: Scheduler) -> None:
    """Checks the layout against the GPUs that the job asks for, and not this machine's."""
    gpus = 0 if config.train.device == "cpu" else scheduler.gpus(config)
    if 0 < gpus < (config.launch.nproc or 0):
        raise InputError(f"launch.nproc={config.launch.nproc} exceeds {name}.gpus={gpus}")
    # GPUs may also come by a directive, a resource or a template of the user's own.
    slurm = config.slurm
    k8s = config.k8s
    unseen = not gpus and any([slurm.directives, slurm.template, k8s.resources, k8s.template])
    if config.train.device == "cuda" and not gpus and not unseen:
        raise InputError(f"train.device=cuda needs GPUs, and {name}.gpus is 0")
    strategy = config.strategy
    if isinstance(strategy, DeepSpeedConfig) and not scheduler.sees_our_files(config):
        config = replace(config, strategy=replace(strategy, config=None))
    if config.launch.nproc or not unseen:
        node_counts(config, config.launch.nproc or 1)


def require_files(config: PlacementConfig, command: list[str] | None) -> None:
    """Raises unless the command's program and the config's data paths exist on this machine."""
    if command:
        require_program(command[0])
    if not isinstance(config, Config):
        return
    mixed = isinstance(config.data, MixtureConfig) and mixture_sources(config.data)
    sources = [source for source, _ in mixed.values()] if mixed else [config.data]
    for data in sources:
        if isinstance(data, Custom | MixtureConfig | HFDataConfig):
            continue
        # The nodes may have credentials that this machine lacks.
        if getattr(data, "download", False) or urls.protocol_of(data.path):
            continue
        # Patterns and `${…}` are for the job to resolve. Megatron names a pair by its prefix.
        paths = [Path(urls.as_path(data.path) + suffix).expanduser() for suffix in ("", ".idx")]
        if not set(data.path) & set("{*?[") and not any(map(Path.exists, paths)):
            raise InputError(
                f"data.path={data.path} does not exist; if only the nodes have it, "
                "test for it in slurm.setup"
            )
