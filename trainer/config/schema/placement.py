"""The sections of the config that say where a run goes, whatever it trains."""

import math
import re
from dataclasses import dataclass
from typing import Any, Literal

from trainer.config.schema.fields import option
from trainer.utils.durations import parse_duration
from trainer.utils.errors import InputError


@dataclass
class RunConfig:
    """The section `run`: where the run's files go."""

    dir: str | None = option(
        None, "The run's folder, which identifies it; null is a new one under `runs/`."
    )


@dataclass
class LaunchConfig:
    """The section `launch`: how many ranks and nodes there are, and how they are supervised."""

    nproc: int | None = option(None, "Ranks per node; null is one per GPU, else one.", at_least=1)
    nodes: int = option(1, "Nodes to train on. Any more that join are spares.", at_least=1)
    min_nodes: int | None = option(
        None, "The fewest nodes to go on training with; null is `launch.nodes`.", at_least=1
    )
    spares: int = option(
        0, "Extra nodes to ask the scheduler for. With one node, 1 lets others join.", at_least=0
    )
    max_restarts: int = option(3, "Restarts allowed without getting further.", at_least=0)
    max_node_failures: int = option(3, "Failures in a day that shut a node out.", at_least=1)
    hang_timeout: float | Literal["auto"] = option(
        "auto", "Seconds without progress that mean a hang; `auto` learns it.", above=0
    )
    node_timeout: float = option(
        30.0, "Seconds of silence after which a node is lost.", at_least=0.5
    )
    join_timeout: float = option(900.0, "Seconds to wait for `launch.min_nodes`.", above=0)
    snapshot_gib: float | None = option(
        None,
        "A node's memory for snapshots; null is what the job can spare, 0 is no snapshots.",
        at_least=0,
    )
    address: str | None = option(
        None, "Where other nodes reach this one: an address, interface or subnet; null detects it."
    )
    endpoint: str | None = option(
        None, "The `HOST:PORT` at which the nodes meet; null meets through `run.dir`."
    )
    replace: Literal["never", "spare", "shrink"] = option(
        "spare",
        "When to give up a slow or sick node: `never`, if there is a `spare`, or also if the run "
        "must `shrink`.",
    )
    check: bool = option(
        True, "Run the quick form of `pitstop doctor` before training on several nodes."
    )
    network: Literal["auto", "infiniband", "roce", "ethernet"] = option(
        "auto",
        "The network that NCCL must use: `infiniband`, `roce` or `ethernet`; `auto` lets NCCL "
        "choose.",
    )

    def __post_init__(self) -> None:
        if (self.min_nodes or 0) > self.nodes:
            raise InputError(f"launch.min_nodes={self.min_nodes} exceeds launch.nodes={self.nodes}")
        host, _, port = (self.endpoint or "host:1").rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 65536):
            raise InputError(f"launch.endpoint={self.endpoint} must be HOST:PORT")

    @property
    def all_nodes(self) -> int:
        """The number of nodes to ask for, spares included."""
        return self.nodes + self.spares

    @property
    def fewest_nodes(self) -> int:
        """The fewest nodes with which training goes on."""
        return self.min_nodes or self.nodes

    @property
    def dispensable_nodes(self) -> int:
        """How many nodes the run can lose and still go on."""
        return self.all_nodes - self.fewest_nodes

    @property
    def single_node(self) -> bool:
        """Whether the run has a single node and no spares."""
        return self.all_nodes == 1

    @property
    def fixed_hang_timeout(self) -> float | None:
        """The hang timeout in seconds, or None if it is learnt from the steps."""
        return None if self.hang_timeout == "auto" else self.hang_timeout


@dataclass
class SlurmConfig:
    """The section `slurm`: the job that is submitted to Slurm."""

    name: str | None = option(None, "The job's name; null is the run directory's.")
    partition: str | None = option(
        None, "The partition to submit to; null leaves it to the cluster."
    )
    account: str | None = option(None, "The account to charge.")
    qos: str | None = option(None, "The quality of service.")
    time: str | None = option(
        None, "The time limit of each allocation: `4:00:00`, `1-12`, `90m`, `4h`."
    )
    memory: str | None = option(
        None, "Memory per node, such as `500G`; 0 is all of it, null is what snapshots need."
    )
    constraint: str | None = option(None, "Features that the nodes must have.")
    gpu_type: str | None = option(None, "The type of GPU to ask for, such as `h100`.")
    gpus: int = option(0, "GPUs per node.", at_least=0)
    cpus: int | None = option(
        None, "CPUs per node; null is 4 per GPU, else 1 per rank.", at_least=1
    )
    save_seconds: int | None = option(
        None,
        "How long before the time limit to save; null is 300, or a quarter of a short limit.",
        at_least=1,
        at_most=65535,
    )
    directives: list[str] = option([], "More options of `sbatch`, each as `--name=value`.")
    setup: list[str] = option([], "Shell lines that run first, such as `module load cuda`.")
    image: str | None = option(None, "A container image that holds Pitstop.")
    runtime: Literal["pyxis", "apptainer"] = option(
        "pyxis", "What runs the container: `pyxis` or `apptainer`."
    )
    mounts: list[str] = option(
        [], "More folders to mount in the container, as `PATH` or `SOURCE:TARGET`."
    )
    template: str | None = option(None, "A Jinja template in place of the built-in one.")

    def __post_init__(self) -> None:
        if self.seconds and (self.save_seconds or 0) >= self.seconds:
            raise InputError(
                f"slurm.save_seconds={self.save_seconds} leaves nothing of slurm.time={self.time}"
            )
        if self.memory and not re.fullmatch(r"\d+([KMGT]B?)?", self.memory, re.I | re.A):
            raise InputError(f"slurm.memory={self.memory} must be a whole size, such as 500G")
        if self.gpu_type and not self.gpus:
            raise InputError(f"slurm.gpu_type={self.gpu_type} needs a number in slurm.gpus")

    @property
    def seconds(self) -> int | None:
        """The time limit in seconds, or None if it is not set. 0 is unlimited, as in Slurm."""
        if self.time is None:
            return None
        if self.time.lower() in ("unlimited", "infinite"):
            return 0
        if (seconds := parse_duration(self.time, clock=True)) is None:
            raise InputError(f"slurm.time={self.time} must be a time such as 4:00:00, 1-12 or 4h")
        return math.ceil(seconds)


@dataclass
class K8sConfig:
    """The section `k8s`: the job that is submitted to Kubernetes."""

    image: str | None = option(None, "A container image that holds Pitstop. Required.")
    volume_claim: str | None = option(None, "A volume claim that all pods can write to. Required.")
    mount_path: str = option("/shared", "Where the pods mount `k8s.volume_claim`.")
    workdir: str | None = option(None, "The pods' working folder; null is `k8s.mount_path`.")
    name: str | None = option(None, "The job's name; null derives it from `run.dir`.")
    namespace: str | None = option(None, "The job's namespace; null is kubectl's current one.")
    kind: Literal["job", "jobset"] = option("job", "`job`, or `jobset` for a JobSet.")
    gpus: int = option(0, "GPUs per pod, as `nvidia.com/gpu`.", at_least=0)
    cpus: float | None = option(
        None, "CPUs to request for a pod; its ranks share them out.", above=0
    )
    memory: str | None = option(
        None, "A pod's memory request and limit, as in `500Gi`; null requests what snapshots need."
    )
    shm: str | None = option(None, "A limit for `/dev/shm`, which counts as memory.")
    resources: dict[str, Any] = option({}, "More resources per pod, such as `{rdma/ib: 1}`.")
    node_selector: dict[str, Any] = option({}, "Labels that the nodes must have.")
    tolerations: list[dict[str, Any]] = option(
        [], "The pods' tolerations, written as in a pod's spec."
    )
    annotations: dict[str, Any] = option({}, "The pods' annotations, such as Multus's networks.")
    queue: str | None = option(None, "A Kueue LocalQueue.")
    env: dict[str, Any] = option({}, "Environment variables that are not secret.")
    secrets: list[str] = option([], "Names of Secrets whose keys become variables.")
    pull_secrets: list[str] = option([], "Names of Secrets for pulling the image.")
    service_account: str | None = option(None, "The pods' service account; null mounts no token.")
    user: int = option(1000, "The pods' user and group.", at_least=1, below=2**31)
    groups: list[int] = option([], "More groups of that user, for access to the volume.")
    fs_group: int | None = option(
        None, "The pods' `fsGroup`. The kubelet may give it every file of the volume.", at_least=0
    )
    save_seconds: int = option(300, "Time for a step and a save after an eviction.", at_least=1)
    retries: int = option(3, "How often each pod may fail. Evictions do not count.", at_least=0)
    template: str | None = option(None, "A Jinja template in place of the built-in one.")

    def __post_init__(self) -> None:
        for key, size in (("memory", self.memory), ("shm", self.shm)):
            if size and not re.fullmatch(r"[0-9]+(\.[0-9]+)?([MGT]i?|Ki)", size):
                raise InputError(f"k8s.{key}={size} must be a size with a unit, such as 64Gi")


@dataclass
class PlacementConfig:
    """The sections that say where a run goes."""

    run: RunConfig
    launch: LaunchConfig
    slurm: SlurmConfig
    k8s: K8sConfig

    def __post_init__(self) -> None:
        if not self.launch.single_node and not self.run.dir:
            raise InputError("run.dir is not set; several nodes need a folder that all of them see")
