"""Kubernetes: the manifests, and the Job that they become."""

import hashlib
import json
import posixpath
import re
import shlex
from dataclasses import asdict, replace
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from launch.schedulers import templates
from launch.schedulers.jobs import Job, Submission
from launch.schedulers.tools import Refused, call
from trainer.config.frozen import one_line
from trainer.config.schema import CommandConfig, Config
from trainer.config.schema.placement import (
    K8sConfig,
    LaunchConfig,
    PlacementConfig,
    RunConfig,
    SlurmConfig,
)
from trainer.config.secrets import scrub
from trainer.config.tree import flatten
from trainer.utils.errors import InputError, brief

_RUN_LABEL = "pitstop/run"
_JOB_LABEL = "pitstop/job"
# A pod's host name adds to it, and has 63 characters at most.
_LONGEST_NAME = 45
# SuccessCriteriaMet and FailureTarget mean that only the pods are left to end.
# They count as ended, because a pod on a lost node never ends.
_ENDED = ("Complete", "SuccessCriteriaMet", "Failed", "FailureTarget", "Completed")


def run_dir(config: PlacementConfig) -> str:
    """Returns `run.dir` as the pods see it. It raises if outputs would not be on the volume."""
    k8s = config.k8s
    for key in ("image", "volume_claim"):
        if not getattr(k8s, key):
            raise InputError(f"k8s.{key} is not set; a job needs k8s.image and k8s.volume_claim")
    for key, folder in (("mount_path", k8s.mount_path), ("workdir", k8s.workdir or "/")):
        if not folder.startswith("/") or ":" in folder:
            raise InputError(f"k8s.{key}={folder} must be an absolute path without a colon")
    path = posixpath.normpath(posixpath.join(k8s.mount_path, config.run.dir or ""))
    lasting = {"run.dir": path}
    if isinstance(config, Config) and (store := config.checkpoint.folder):
        workdir = k8s.workdir or k8s.mount_path
        lasting["checkpoint.dir"] = posixpath.normpath(posixpath.join(workdir, store))
    for key, folder in lasting.items():
        if not PurePosixPath(folder).is_relative_to(k8s.mount_path) and not k8s.template:
            raise InputError(
                f"{key}={folder} is not on the shared volume, and would be lost with its pod; "
                f"put it under k8s.mount_path={k8s.mount_path}"
            )
    return path


def gpus(config: PlacementConfig) -> int:
    """Returns the number of GPUs that each pod asks for."""
    return config.k8s.gpus


def names_memory(config: PlacementConfig) -> bool:
    """Whether the user has said how much memory a pod asks for."""
    return bool(config.k8s.memory or config.k8s.resources.get("memory"))


def sees_our_files(config: PlacementConfig) -> bool:
    """Returns False, because a pod has its image's files and not this machine's."""
    return False


def render(submission: Submission) -> str:
    """Returns the manifests of a submission."""
    return _manifests(submission, asdict(submission.config))


def ready_file() -> str:
    """Returns the text of k8s/job.yaml, the manifests that are ready to use."""
    k8s = K8sConfig("localhost/pitstop:dev", "pitstop", name="pitstop-demo", cpus=1)
    config = PlacementConfig(
        RunConfig("/shared/runs/demo"), LaunchConfig(nodes=2), SlurmConfig(), k8s
    )
    arguments = ["train", "experiment=demo", "launch.nodes=2", f"run.dir={config.run.dir}"]
    return _manifests(Submission(config, arguments), None)


def _manifests(submission: Submission, config_tree: dict[str, Any] | None) -> str:
    config = submission.config
    k8s = config.k8s
    launch = config.launch
    name = _name(config)
    selector = {_JOB_LABEL: name}
    labels = selector | {_RUN_LABEL: _digest(run_dir(config))}
    metadata = {"name": name} | ({"namespace": k8s.namespace} if k8s.namespace else {})
    queue = {"kueue.x-k8s.io/queue-name": k8s.queue} if k8s.queue else {}
    values = {
        "config": config_tree,
        "k8s": k8s,
        "name": name,
        "selector": selector,
        "metadata": metadata | {"labels": labels},
        "job_metadata": metadata | {"labels": labels | queue},
        "metrics_port": _metrics_port(config),
        "pods": launch.all_nodes,
        "dispensable": launch.dispensable_nodes,
        "workdir": k8s.workdir or k8s.mount_path,
        "arguments": [_escape_dollars(word) for word in _join_frozen(submission.arguments)],
        "env": _variables(k8s, name, launch.nproc or 1),
        "env_from": [{"secretRef": {"name": secret}} for secret in k8s.secrets],
        "resources": _resources(k8s, submission.memory_gib),
        "annotations": _flat_strings(k8s.annotations),
        "placement": {
            "nodeSelector": _flat_strings(k8s.node_selector),
            "tolerations": k8s.tolerations,
            "imagePullSecrets": [{"name": secret} for secret in k8s.pull_secrets],
        },
        "shm": {"medium": "Memory"} | ({"sizeLimit": k8s.shm} if k8s.shm else {}),
    }
    file = Path(k8s.template or templates.built_in("k8s", "job.yaml.j2"))
    text = templates.render(file, _quote, values)
    try:
        list(yaml.safe_load_all(text))
    except yaml.YAMLError as error:
        raise InputError(f"{file} does not give YAML: {brief(error)}") from None
    return text


def _quote(value: Any) -> str:
    if re.search("[\0\ud800-\udfff]", value if isinstance(value, str) else ""):
        raise InputError(f"{value!r} is not text that Kubernetes can hold")
    return one_line(value)


def _join_frozen(arguments: list[str]) -> list[str]:
    """Joins each `--frozen` with its value, so that a section of the config takes one line."""
    words = iter(arguments)
    joined = []
    for word in words:
        joined.append(f"{word}={next(words)}" if word == "--frozen" else word)
        if word == "--":  # The rest is the user's command, which stays as it is.
            joined.extend(words)
    return joined


def _escape_dollars(text: str) -> str:
    """Escapes `$`, because the kubelet replaces `$(NAME)` and `$$` in arguments and variables."""
    return text.replace("$", "$$")


def _flat_strings(mapping: dict[str, Any]) -> dict[str, str]:
    """Flattens a mapping into string keys and string values.

    An override splits a key such as `kubernetes.io/arch` at its dots, and this joins it again.
    """
    flat = flatten(mapping).items()
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in flat}


def _metrics_port(config: PlacementConfig) -> int | None:
    """The port on which other pods may fetch metrics, if the run serves them beyond loopback."""
    if not isinstance(config, Config | CommandConfig):
        return None
    private = re.fullmatch(r"127\..*|::1|localhost", config.log.prometheus_address)
    return None if private else config.log.prometheus_port


def _variables(k8s: K8sConfig, name: str, ranks: int) -> list[dict[str, str]]:
    variables = {"PITSTOP_JOB": f"k8s/$(POD_NAMESPACE)/{k8s.kind}/{name}"}
    # The cache is on the volume. Otherwise every new pod would tokenise all the data again.
    variables["PITSTOP_CACHE"] = _escape_dollars(f"{k8s.mount_path}/.cache/pitstop")
    if gpus := k8s.gpus or flatten(k8s.resources).get("nvidia.com/gpu"):
        # So that a pod which cannot use them fails, and does not train on its CPUs.
        variables["PITSTOP_GPUS"] = str(gpus)
    elif not re.search("gpu|nvidia", str(k8s.resources)):
        # The image's `all` could show it the GPUs of other pods.
        variables["NVIDIA_VISIBLE_DEVICES"] = "void"
    if k8s.cpus:  # A pod sees all cores of its node, whatever it has requested.
        variables["OMP_NUM_THREADS"] = str(max(1, int(k8s.cpus // ranks)))
    for key, value in _flat_strings(k8s.env).items():
        if scrub(f"{key}={value}") != f"{key}={value}":
            raise InputError(f"k8s.env.{key} holds a secret; name a Secret in k8s.secrets instead")
        variables[key] = _escape_dollars(value)
    return [{"name": key, "value": value} for key, value in variables.items()]


def _resources(k8s: K8sConfig, memory_gib: int | None) -> dict[str, dict[str, Any]]:
    """Returns a pod's requests and limits.

    CPUs get no limit, as throttling one rank stalls all. Nor does `memory_gib`, an estimate.
    """
    wanted = {"nvidia.com/gpu": k8s.gpus, "memory": k8s.memory} | flatten(k8s.resources)
    limits = {key: value for key, value in wanted.items() if value}
    unlimited = {"cpu": k8s.cpus, "memory": memory_gib and f"{memory_gib}Gi"}
    requests = limits | {key: value for key, value in unlimited.items() if value}
    both = {"limits": limits, "requests": requests}
    return {key: value for key, value in both.items() if value}


def _digest(path: str) -> str:
    return hashlib.sha256(posixpath.normpath(path).encode(errors="replace")).hexdigest()[:16]


def _name(config: PlacementConfig) -> str:
    path = run_dir(config)
    slug = "-".join(re.findall("[a-z0-9]+", posixpath.basename(path).lower()))[:30].strip("-")
    name = config.k8s.name or "-".join(filter(None, ["pitstop", slug, _digest(path)[:6]]))
    if len(name) > _LONGEST_NAME or not re.fullmatch("[a-z]([-a-z0-9]*[a-z0-9])?", name):
        raise InputError(
            f"k8s.name={name} must start with a letter, and have up to {_LONGEST_NAME} "
            "lower-case letters, digits and inner hyphens"
        )
    return name


def _kubectl(namespace: str | None, *words: str, stdin: str = "") -> str:
    options = [f"--namespace={namespace}"] if namespace else []
    return call("kubectl", *options, *words, stdin=stdin)


def submit(submission: Submission, text: str) -> Job:
    """Applies the manifests, and returns the new job. It refuses a run that has an active job."""
    k8s = submission.config.k8s
    job = Job("k8s", f"{k8s.kind}/{_name(submission.config)}", "submitted", True, "", k8s.namespace)
    before = inspect({"id": job.id, "namespace": k8s.namespace or ""})
    for other in (before, find(run_dir(submission.config), k8s.namespace)):
        if other and other.active:
            raise InputError(f"the run has a job already: {other}; end it with pitstop stop")
    _require_references(k8s)
    if before:  # A Job that has ended never runs again.
        _kubectl(k8s.namespace, "delete", job.id)  # Its pods are removed in the background.
    # A dry run comes first, or a refused Job would leave the objects before it behind.
    _kubectl(k8s.namespace, "apply", "--dry-run=server", "--filename=-", stdin=text)
    _kubectl(k8s.namespace, "apply", "--filename=-", stdin=text)
    return job


def _require_references(k8s: K8sConfig) -> None:
    """Raises if the volume claim or a Secret is missing, which would leave the pods pending.

    A user who is forbidden to look at them passes.
    """
    secrets = [("secrets", "secret", name) for name in k8s.secrets]
    for key, kind, name in [("volume_claim", "pvc", k8s.volume_claim), *secrets]:
        try:
            _kubectl(k8s.namespace, "get", f"{kind}/{name}", "--output=name")
        except Refused as refusal:
            if "(Forbidden)" not in str(refusal) and not k8s.template:
                raise InputError(f"k8s.{key}: {refusal}") from None


def logs_command(job: Job, config: PlacementConfig) -> str:
    """Returns a kubectl command that follows the logs of all pods."""
    namespace = ["-n", job.namespace] if job.namespace else []
    pods = ["-l", f"{_JOB_LABEL}={_name(config)}", f"--max-log-requests={config.launch.all_nodes}"]
    return shlex.join(["kubectl", *namespace, "logs", "-f", *pods])


def inspect(record: dict[str, str]) -> Job | None:
    """Asks kubectl about a recorded job. Returns None if it does not exist."""
    namespace = record.get("namespace") or None
    output = _kubectl(namespace, "get", "--ignore-not-found", "--output=json", "--", record["id"])
    return _job(json.loads(output)) if output.strip() else None


def find(path: str, namespace: str | None) -> Job | None:
    """Finds a run's job by its label, for a machine that does not see the volume."""
    for kind in ("job", "jobset"):
        try:
            label = f"--selector={_RUN_LABEL}={_digest(path)}"
            items = json.loads(_kubectl(namespace, "get", kind, label, "--output=json"))["items"]
        except Refused:
            if kind == "job":
                raise
            return None  # Few clusters have JobSets.
        if items:
            return max(map(_job, items), key=lambda job: job.active)
    return None


def _job(item: dict[str, Any]) -> Job:
    """Builds a `Job` from kubectl's JSON for a Job or a JobSet."""
    metadata = item["metadata"]
    status = item.get("status", {})
    name = f"{item['kind'].lower()}/{metadata['name']}"
    job = Job("k8s", name, "Pending", True, namespace=metadata["namespace"])
    conditions = [
        condition for condition in status.get("conditions", []) if condition["status"] == "True"
    ]
    if "deletionTimestamp" in metadata:
        return replace(job, state="Terminating")
    if conditions:
        last = next(
            (condition for end in _ENDED for condition in conditions if condition["type"] == end),
            conditions[-1],
        )
        detail = last.get("message", "") if last["type"].startswith("Fail") else ""
        return replace(job, state=last["type"], active=last["type"] not in _ENDED, detail=detail)
    if "parallelism" not in item["spec"]:
        return replace(job, state="Running")
    detail = f"{status.get('ready', 0)} of {item['spec']['parallelism']} pods run"
    return replace(job, state="Running" if status.get("ready") else "Pending", detail=detail)


def cancel(job: Job) -> None:
    """Deletes the job.

    Its pods get SIGTERM and their grace period to save, and the job is gone when they are.
    """
    _kubectl(job.namespace, "delete", "--cascade=foreground", "--wait=false", "--", job.id)
