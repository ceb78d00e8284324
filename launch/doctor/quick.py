"""The quick check that the ranks run before a node first trains with others."""

import torch

from launch.doctor import host, probes
from launch.doctor.findings import Finding, Node, judge
from trainer.config.schema import Config
from trainer.distributed import devices
from trainer.distributed.world import init_world
from trainer.health.failures import Failure, ReportedFailure
from trainer.run.directory import RunDir
from trainer.run.lease import Superseded
from trainer.training.supervision import Supervision
from trainer.utils.errors import InputError, SaveError, using_storage
from trainer.utils.output import print_notice


def check(config: Config, supervision: Supervision) -> None:
    """Checks each node's devices, versions and storage. All ranks call it together.

    A node that fails it is the first to be replaced.
    """
    world = init_world(config.train.device)
    if not world.any_rank(not supervision.has_trained):
        return
    devices.tune(config.train, world)
    device = probes.device(world, seconds=0.05)
    if world.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    if not device["correct"]:
        raise ReportedFailure(Failure(world.rank, "corruption", "its device gives wrong products"))
    folder = RunDir(config.run.dir or "").path
    with using_storage(folder):
        facts = {} if world.local_rank else host.facts(folder, quick=True)
    try:
        if facts:
            supervision.fence.check()
    except (Superseded, OSError):
        facts["storage"]["error"] = "it is not the folder that the other nodes see"
    gathered = world.gather_object((facts, device, supervision.has_trained))
    size = world.local_size
    nodes = []
    for first in range(0, len(gathered), size):
        host_facts, _, has_trained = gathered[first]
        node_devices = [measured for _, measured, _ in gathered[first : first + size]]
        nodes.append(host_facts | {"devices": node_devices, "has_trained": has_trained})
    findings = [finding for finding in judge(nodes) if finding.level != "ok"] if nodes else []
    # A spare node would not mend a failure of the versions or of the storage.
    failed = [finding for finding in findings if finding.level == "fail"]
    fatal = [finding for finding in failed if finding.check in ("versions", "storage")]
    if error := world.broadcast_object(_error(fatal[0], nodes, size) if fatal else None):
        raise error
    hosts = [node["host"] for node in nodes]
    for finding in findings:
        print_notice(str(finding))
        supervision.findings.append(finding._asdict())
        if finding in failed and hosts.count(finding.host) == 1:
            supervision.heartbeat.unfit[str(hosts.index(finding.host) * size)] = finding.message


def _error(finding: Finding, nodes: list[Node], ranks_per_node: int) -> Exception:
    """The error for a finding that rules out training. It blames a newcomer if there is one."""
    veterans = [node for node in nodes if node["has_trained"]]
    if any("error" in node["storage"] for node in veterans):
        return SaveError(f"cannot use {finding.message}")
    error = InputError(
        f"{finding.host}: {finding.message}. {finding.advice}, or set launch.check=false"
    )
    for number, node in enumerate(nodes):
        differs = veterans and node["versions"] != veterans[0]["versions"]
        if not node["has_trained"] and (differs or "error" in node["storage"]):
            error.rank = number * ranks_per_node
            break
    return error
