"""`pitstop submit`: checks a config, freezes it into a job, and queues that."""

import json
import shlex
import sys
from dataclasses import replace

from launch.commands import drill
from launch.commands.arguments import add_json_argument, split_command
from launch.drill.settings import set_job_apart
from launch.planner.memory_request import with_memory
from launch.schedulers.jobs import Submission
from launch.schedulers.lookup import SCHEDULERS
from launch.schedulers.submission import prepare, require_files
from trainer.config.arguments import Parser, add_config_arguments, config_sources
from trainer.config.compose import merge_config
from trainer.config.hydra_section import Launch
from trainer.config.schema import Config
from trainer.config.schema.model import HFModelConfig
from trainer.run.directory import RunDir
from trainer.utils.errors import InputError


def main(argv: list[str]) -> int:
    """Queues the job, or with `--dry-run` prints its script or manifests."""
    parser = Parser(
        prog="pitstop submit",
        usage="pitstop submit slurm|k8s [--dry-run] [--doctor|--drill] [KEY=VALUE ...] "
        "[-- COMMAND]",
        description="Queue a run, or with COMMAND a script of your own. "
        "The same run.dir again resumes.",
    )
    # This must come before the overrides, so `config_parser` does not serve here.
    parser.add_argument("scheduler", choices=SCHEDULERS)
    add_config_arguments(parser)
    parser.add_argument("--dry-run", action="store_true", help="only print the script or manifests")
    instead = parser.add_mutually_exclusive_group()
    for name in ("doctor", "drill"):
        instead.add_argument(
            f"--{name}", action="store_true", help=f"run pitstop {name}, and not training"
        )
    drill.add_options(parser)
    add_json_argument(parser)
    arguments, command = split_command(parser, argv)
    scheduler = SCHEDULERS[arguments.scheduler]
    options = drill.given_options(arguments)
    if options and not arguments.drill:
        raise InputError(f"{options[0]} needs --drill")

    def prepared(launch: Launch) -> Submission:
        tree = merge_config(arguments.overrides, *config_sources(arguments), launch=launch)
        if not arguments.drill:
            return prepare(arguments.scheduler, tree, command, arguments.doctor)
        set_job_apart(tree)
        real = prepare(arguments.scheduler, tree, command, doctor=False)
        drill.check_options(arguments, real.config.launch, bool(command))
        return replace(real, arguments=["drill", *options, *real.arguments[1:]])

    submission = prepared(launch := Launch())
    run = RunDir(submission.config.run.dir or "")
    # A resume has the time of the first submission. A pod's volume may not be mounted here.
    is_visible = arguments.scheduler == "slurm" or run.exists()
    if launch.uses_now and is_visible and not arguments.dry_run:
        run.check_usable()
        if (first := run.first_launch(launch.now)) != launch.now:
            submission = prepared(Launch(first))
    submission = with_memory(arguments.scheduler, _with_hub_commit(submission))
    text = scheduler.render(submission)
    config = submission.config
    if arguments.dry_run:
        sys.stdout.write(text)
        return 0
    if scheduler.sees_our_files(config):
        require_files(config, command)
    job = scheduler.submit(submission, text)
    if arguments.json:
        found = {"scheduler": job.scheduler, "id": job.id, "namespace": job.namespace}
        print(json.dumps(found | {"run_dir": config.run.dir}))
        return 0
    gpus = scheduler.gpus(config) or f"no ({job.scheduler}.gpus=0)"
    where = [config.run.dir or ""]
    if job.namespace:
        where += ["-n", job.namespace]
    print(f"{job}: {config.launch.all_nodes} node(s) with {gpus} GPUs each")
    if arguments.drill:
        print(f"the drill's folder: {config.run.dir}")
    else:
        print(f"run directory: {config.run.dir}\n  pitstop status {shlex.join(where)}")
    print(f"  {scheduler.logs_command(job, config)}")
    return 0


def _with_hub_commit(submission: Submission) -> Submission:
    """Pins a model on the hub to its present commit. If that is not to be had, the job does."""
    config = submission.config
    if not isinstance(config, Config) or not isinstance(config.model, HFModelConfig):
        return submission
    from trainer.data import hub  # It imports torch.

    try:
        commits = hub.commits(config.model.path, config.model.revision).values()
    except InputError:
        return submission
    pinned = [f"--hub-commit={commit}" for commit in commits]
    return replace(submission, arguments=[*submission.arguments, *pinned])
