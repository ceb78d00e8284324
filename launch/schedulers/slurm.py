"""Slurm: the batch script, and the job that it becomes."""

import contextlib
import datetime
import os
import re
import shlex
import shutil
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from launch.schedulers import templates
from launch.schedulers.jobs import Job, Submission
from launch.schedulers.templates import Verbatim
from launch.schedulers.tools import Refused, call
from trainer.config.schema import Config
from trainer.config.schema.placement import LaunchConfig, PlacementConfig, SlurmConfig
from trainer.run.directory import RunDir
from trainer.run.lease import LeaseWatcher, held_by
from trainer.utils.errors import FatalError, InputError
from trainer.utils.files import require_writable

_ENDED = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
)
# Options that Pitstop must control to run one supervisor a node, with what to use instead.
_RESERVED_OPTIONS = {
    "nodes": "launch.nodes",
    "ntasks": "launch.nproc",
    "ntasks-per-node": "launch.nproc",
    "ntasks-per-gpu": "launch.nproc",
    "signal": "slurm.save_seconds",
    "job-name": "slurm.name",
    "time": "slurm.time",
    "output": "RUN_DIR/logs, where the output goes",
    "array": "one submission a run",
    "wrap": "pitstop submit slurm -- COMMAND",
}
# sbatch lets `SBATCH_NAME` override `#SBATCH --name`. For these, the variable is named otherwise.
_VARIABLES = {"time": ["TIMELIMIT"], "mem": ["MEM_PER_NODE"], "requeue": ["NO_REQUEUE"]}
# Without it, Enroot shows a container no RDMA adapter.
_PASS_ADAPTERS_IN = 'export MELLANOX_VISIBLE_DEVICES="${MELLANOX_VISIBLE_DEVICES:-all}"'


def run_dir(config: PlacementConfig) -> str:
    """Returns `run.dir` as an absolute path."""
    return str(RunDir(config.run.dir or "").path.absolute())


def gpus(config: PlacementConfig) -> int:
    """Returns the number of GPUs that the job asks for on each node."""
    return _gpus(config.slurm, config.launch)


def _gpus(slurm: SlurmConfig, launch: LaunchConfig) -> int:
    """Returns the GPUs a node from `slurm.directives`, as some sites need, or from `slurm.gpus`."""
    given = dict(text.removeprefix("--").partition("=")[::2] for text in slurm.directives)
    # There is one task a node.
    for name in ("gpus-per-node", "gpus-per-task"):
        if name in given:
            return _count(given[name].split(","))
    for name in ("gres", "tres-per-task"):
        items = given.get(name, "").split(",")
        if of_gpus := [item for item in items if re.match(r"(gres[:/])?gpu\b", item)]:
            return _count(of_gpus)
    if "gpus" not in given:
        return slurm.gpus
    each, rest = divmod(_count(given["gpus"].split(",")), launch.all_nodes)
    if rest:
        raise InputError(
            f"--gpus={given['gpus']} is for the whole job, and does not divide among "
            f"{launch.all_nodes} nodes; set slurm.gpus, the number on each"
        )
    return each


def _count(items: list[str]) -> int:
    """Adds up requests such as `h100:8`. One without a number is for one GPU."""
    last_parts = (re.split("[:=]", item)[-1] for item in items)
    return sum(int(part) if part.isdecimal() else 1 for part in last_parts)


def names_memory(config: PlacementConfig) -> bool:
    """Whether the user has said how much memory the job asks for, in any of Slurm's ways."""
    slurm = config.slurm
    by_directive = any(re.match(r"--mem(-per-[cg]pu)?=", text) for text in slurm.directives)
    by_variable = any(name.startswith("SBATCH_MEM_PER_") for name in os.environ)
    return bool(slurm.memory) or by_directive or by_variable


def sees_our_files(config: PlacementConfig) -> bool:
    """Whether the job sees this machine's files, so that they can be checked here.

    A container has other files, and set-up lines may fetch data or put a program on PATH.
    """
    return not config.slurm.image and not config.slurm.setup


def render(submission: Submission) -> str:
    """Returns the batch script of a submission."""
    config = submission.config
    slurm = submission.config.slurm
    if submission.memory_gib:
        slurm = replace(slurm, memory=f"{submission.memory_gib}G")
    log = str(RunDir(run_dir(config).replace("%", "%%")).slurm_log("%j"))
    if "\\" in log:
        raise InputError("run.dir has a backslash, which Slurm drops from the name of a log")
    options = {"job-name": _name(config), "output": log}
    options |= _options(slurm, config.launch, "TERM" if submission.is_user_command else "USR1")
    installed = Path(sys.executable).with_name("pitstop")
    program = str(installed) if installed.exists() and not slurm.image else "pitstop"
    command = [*_container(config), program, *submission.arguments]
    if slurm.image and slurm.runtime == "pyxis" and config.launch.network in ("infiniband", "roce"):
        slurm = replace(slurm, setup=[_PASS_ADAPTERS_IN, *slurm.setup])
    return _script(slurm, options, command, asdict(config), RunDir(run_dir(config)))


def ready_file() -> str:
    """Returns the text of slurm/train.sbatch, the script that is ready to use."""
    slurm = SlurmConfig(time="1h")
    options = {"job-name": "pitstop"} | _options(slurm, LaunchConfig(nodes=2), "USR1")
    rest = ('"launch.nodes=$SLURM_JOB_NUM_NODES"', '"run.dir=runs/$SLURM_JOB_ID"')
    command = ["pitstop", "train", *map(Verbatim, (*rest, '"${@:-experiment=demo}"'))]
    return _script(slurm, options, command, config=None, run=None)


def _script(
    slurm: SlurmConfig,
    options: dict[str, Any],
    command: list[str],
    config: dict[str, Any] | None,
    run: RunDir | None,
) -> str:
    file = Path(slurm.template or templates.built_in("slurm", "train.sbatch.j2"))
    values = {
        "directives": [_directive(name, value) for name, value in options.items() if value],
        "setup": [Verbatim(line) for line in slurm.setup],
        "command": _lines(command),
        "config": config,
        "logs": str(run.logs) if run else Verbatim('"$PWD"'),
        "job_file": run and str(run.job_file),
    }
    return templates.render(file, quote, values)


def _options(slurm: SlurmConfig, launch: LaunchConfig, signal: str) -> dict[str, Any]:
    """Returns the sbatch options by name. The value True stands for a flag."""
    seconds = slurm.seconds
    days, rest = divmod(seconds or 0, 86400)
    time_limit = str(datetime.timedelta(seconds=rest))
    if days:
        time_limit = f"{days}-{time_limit}"
    lead = slurm.save_seconds or min(300, (seconds or 0) // 4) or 300
    options: dict[str, Any] = {
        **{key: getattr(slurm, key) for key in ("partition", "account", "qos", "constraint")},
        "time": slurm.time and time_limit,
        "nodes": launch.all_nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": slurm.cpus or 4 * _gpus(slurm, launch) or launch.nproc or 1,
        "gres": slurm.gpus and ":".join(filter(None, ["gpu", slurm.gpu_type, str(slurm.gpus)])),
        "mem": slurm.memory,
        # The signal goes to the tasks and not to the script, which is lost with the batch host.
        "signal": f"{signal}@{lead}",
        "requeue": True,
        "open-mode": "append",
        # Without it, Slurm requeues the job when it loses a node.
        "no-kill": launch.dispensable_nodes > 0,
    }
    for text in slurm.directives:
        if not (match := re.fullmatch(r"--([a-z][a-z-]*)(?:=(.+))?", text, re.DOTALL)):
            raise InputError(f"slurm.directives has {text!r}; write each as --name or --name=value")
        name, value = match.groups()
        if name in _RESERVED_OPTIONS:
            raise InputError(f"slurm.directives cannot set --{name}; use {_RESERVED_OPTIONS[name]}")
        options[name] = value or True
    if options.keys() & {"gpus", "gpus-per-node", "gpus-per-task"}:
        if not any(text.startswith("--gres") for text in slurm.directives):
            options["gres"] = None  # Slurm refuses two ways of asking.
        if "gpus" in options and not options.keys() & {"gpus-per-node", "gpus-per-task"}:
            # Slurm would be free to spread them unevenly.
            kind, colon, _ = str(options["gpus"]).rpartition(":")
            options["gpus-per-node"] = f"{kind}{colon}{_gpus(slurm, launch)}"
    return options


def _directive(name: str, value: Any) -> Verbatim:
    """Formats an option for an #SBATCH line, whose quotes and backslashes are not the shell's."""
    if value is True:
        return Verbatim(f"--{name}")
    if not (text := str(value)).isprintable():
        raise InputError(f"--{name}={text!r} has a character that no #SBATCH line can hold")
    if not re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII):
        text = '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return Verbatim(f"--{name}={text}")


def quote(value: Any) -> str:
    """Quotes a value as one word of bash.

    The word stays on one line, because sbatch could take a line inside it for a directive.
    """
    text = str(value)
    if text.isascii() and text.isprintable():
        return shlex.quote(text)
    if "\0" in text:
        raise InputError(f"{text!r} has a NUL, which no command can be given")
    plain = set(range(32, 127)) - set(b"\\'")
    escaped = "".join(
        chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in os.fsencode(text)
    )
    return f"$'{escaped}'"


def _lines(command: list[str]) -> Verbatim:
    words = [word if isinstance(word, Verbatim) else quote(word) for word in command]
    breaks = ("--frozen", "--")
    return Verbatim(" ".join(f"\\\n  {word}" if word in breaks else word for word in words))


def _container(config: PlacementConfig) -> list[str]:
    """Returns the srun arguments that run a command in `slurm.image`, if that is set."""
    slurm = config.slurm
    here = str(Path.cwd())
    if not slurm.image:
        return []
    own = [here, *_folders(config)]
    for path in own:
        if re.search(r'[,:\s"]', path):
            raise InputError(f"{path!r} cannot be mounted: it has a comma, colon, quote or space")
    mounts = ",".join(path if ":" in path else f"{path}:{path}" for path in [*own, *slurm.mounts])
    if slurm.runtime == "pyxis":
        flags = {"image": slurm.image, "mounts": mounts, "workdir": here}
        return [f"--container-{name}={value}" for name, value in flags.items()]
    if slurm.image.startswith("-"):
        raise InputError(f"slurm.image={slurm.image} is not an image")
    devices = ["--nv"] if gpus(config) else []
    where = (f"--bind={mounts}", f"--pwd={here}")
    return ["apptainer", "exec", "--no-eval", *devices, *where, slurm.image]


def _folders(config: PlacementConfig) -> list[str]:
    """Returns the folders that the job writes to."""
    store = config.checkpoint.folder if isinstance(config, Config) else None
    local = [str(Path(store).expanduser().absolute())] if store else []
    return [run_dir(config), *local]


def _name(config: PlacementConfig) -> str:
    return config.slurm.name or Path(run_dir(config)).name


def submit(submission: Submission, text: str) -> Job:
    """Queues the script with sbatch, and records the job in the run directory.

    It refuses a run that already has a job or is in use.
    """
    run = RunDir(run_dir(submission.config))
    run.check_usable()
    if not shutil.which("sbatch"):
        raise InputError("sbatch is not on PATH; submit from a login node, or add --dry-run")
    if run.job().get("scheduler") == "slurm" and (job := inspect(run.job())) and job.active:
        raise InputError(f"{run.path} has a job already: {job}; end it with pitstop stop")
    if (watch := LeaseWatcher(run.path, submission.config.launch.node_timeout)).wait():
        raise held_by(watch)
    named = re.findall(r"^#SBATCH\s+--([\w-]+)", text, re.MULTILINE)
    variable_names = {
        v for n in named for v in (n.upper().replace("-", "_"), *_VARIABLES.get(n, ()))
    }
    overriding = {f"SBATCH_{name}" for name in (*variable_names, "ARRAY_INX")}
    env = {k: v for k, v in os.environ.items() if k not in overriding}
    # Slurm fails a job whose log it cannot open, and a container one whose mount is missing.
    needed = [run.logs, *map(Path, _folders(submission.config))]
    made = sorted({p for folder in needed for p in (folder, *folder.parents) if not p.exists()})
    for folder in needed:
        require_writable("the folder", folder)
    for folder in made:
        folder.mkdir(parents=True, exist_ok=True)
    try:
        output = call("sbatch", "--parsable", stdin=text, env=env)
    except Refused:
        for folder in reversed(made):
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise
    if not (
        match := re.search(r"^(?:Submitted batch job )?(\d+)(?:;(\S+))?", output, re.MULTILINE)
    ):
        raise FatalError(f"sbatch named no job: {output.strip()}")
    slurm = submission.config.slurm
    record = {"scheduler": "slurm", "id": match[1]}
    if match[2]:  # It was chosen with --clusters.
        record["cluster"] = match[2]
    record["submitted"] = str(time.time())
    run.record_job(record if slurm.template else record | {"name": _name(submission.config)})
    return Job("slurm", match[1], "submitted", True)


def logs_command(job: Job, config: PlacementConfig) -> str:
    """Returns a shell command that follows the job's log."""
    return f"tail -F {quote(RunDir(run_dir(config)).slurm_log(job.id))}"


def inspect(record: dict[str, str]) -> Job | None:
    """Asks squeue about a recorded job. Returns None once Slurm has forgotten it."""
    try:
        fields = (f"--jobs={record['id']}", "--format=%T|%r|%N|%j")
        line = call("squeue", *_on(record.get("cluster")), "-h", "--states=all", *fields)
    except Refused as refusal:
        if "Invalid job id" in str(refusal):
            return None
        raise
    if line.count("|") < 3:
        return None
    state, reason, nodes, name = line.rstrip("\n").split("|", 3)
    if name != record.get("name", name):  # The number has been used again, or on another cluster.
        return None
    if state == "RUNNING":
        detail = f"on {nodes}"
    elif reason == "None":
        detail = ""
    else:
        detail = reason
    return Job(
        "slurm", record["id"], state, state not in _ENDED, detail, cluster=record.get("cluster")
    )


def cancel(job: Job) -> None:
    """Cancels the job with scancel."""
    call("scancel", *_on(job.cluster), job.id)


def _on(cluster: str | None) -> list[str]:
    """The option that names a cluster. It needs slurmdbd, so it is left out wherever possible."""
    return [f"--clusters={cluster}"] if cluster else []
