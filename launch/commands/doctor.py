"""`pitstop doctor`: checks nodes, network and storage."""

import json
from dataclasses import replace
from pathlib import Path

import yaml

from launch.commands.arguments import config_parser
from launch.doctor.description import describe
from launch.doctor.examination import NodeCheck
from launch.schedulers import allocation
from launch.supervisor import fork_server
from trainer.config.arguments import config_sources
from trainer.config.compose import merge_config, partial_config
from trainer.config.schema.placement import PlacementConfig
from trainer.utils.errors import InputError
from trainer.utils.files import require_writable, write_atomically
from trainer.utils.output import printable


def main(argv: list[str]) -> int:
    """Runs the checks and prints the findings. The exit code is not 0 if one has failed."""
    parser = config_parser(
        "doctor",
        description="Check this node, or with launch.nodes and run.dir all on which it is started. "
        "Exits 1 if a check fails.",
    )
    parser.add_argument(
        "--timeout", type=float, default=60, metavar="S", help="for one pair of nodes (default: 60)"
    )
    parser.add_argument(
        "--output", "-o", type=Path, metavar="FILE", help="write a description for pitstop plan"
    )
    arguments = parser.parse_intermixed_args(argv)
    tree = merge_config(arguments.overrides, *config_sources(arguments))
    config = partial_config(tree, PlacementConfig)
    job = allocation.current()
    if not arguments.timeout > 0:
        raise InputError("--timeout must be above 0")
    if "join_timeout" not in (tree.get("launch") or {}) and not job.job:
        config = replace(config, launch=replace(config.launch, join_timeout=arguments.timeout))
    if not config.launch.single_node:
        require_writable("run.dir", Path(config.run.dir or "").expanduser())
    if arguments.output:
        require_writable("--output", arguments.output.parent)
    fork_server.start()
    device = (tree.get("train") or {}).get("device", "auto")
    examination = NodeCheck(config, device, arguments.timeout)
    nodes, findings = examination.examine()
    healthy = all(finding.level != "fail" for finding in findings)
    if arguments.json:
        found = [finding._asdict() for finding in findings]
        print(json.dumps({"ok": healthy, "findings": found, "nodes": nodes}))
    elif examination.is_leader or not job.fixed_size:  # Slurm joins the output of all nodes.
        print(printable("\n".join(map(str, findings))))
    if arguments.output and examination.is_leader and any(node["devices"] for node in nodes):
        arguments.output.parent.mkdir(parents=True, exist_ok=True)
        text = yaml.safe_dump(describe(nodes), sort_keys=False)
        write_atomically(arguments.output, f"# Measured by pitstop doctor.\n{text}")
    if healthy:
        return 0
    # Kubernetes would start a pod again after any other code.
    return InputError.exit_code if job.replaces_nodes else 1
