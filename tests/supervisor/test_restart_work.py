"""Work that a restart is spared: imports, and process groups that nothing uses."""

import sys
from importlib.util import find_spec

import pytest
import torch.distributed as dist
from testbed.helpers import command, environment, on_ranks

from trainer.distributed.mesh import Mesh
from trainer.distributed.parallel_dims import ParallelDims
from trainer.distributed.world import init_world

# Says which libraries a rank has from its fork server, and whether it can use its GPU.
SCRIPT = """
import sys

def look():
    import torch
    return [name in sys.modules for name in ("peft", "deepspeed")], torch.ones(1).cuda().item()

if __name__ == "__main__":
    from launch.supervisor import fork_server, ranks
    fork_server.start(*sys.argv[1:])
    print(ranks.run_ranks(1, look))
"""


def groups_of_one(*layouts):
    """How many groups of a single rank the mesh of each layout makes."""
    init_world("cpu")
    groups = dist.distributed_c10d._world.pg_map
    counts = []
    for dims in layouts:
        before = set(groups)
        Mesh(dims, "cpu")
        counts.append(sum(group.size() == 1 for group in set(groups) - before))
    return counts


def test_an_axis_of_size_1_gets_no_group_unless_fsdp_shards_over_it():
    assert on_ranks(2, groups_of_one, ParallelDims(2), ParallelDims(2, ep=2)) == [[0, 1]] * 2


@pytest.mark.gpu
@pytest.mark.newest_torch
def test_with_a_gpu_ranks_get_transformers_and_deepspeed_from_the_fork_server(tmp_path):
    if not find_spec("peft"):
        pytest.skip("needs the extra hf")
    (tmp_path / "look.py").write_text(SCRIPT)
    done = command(sys.executable, "look.py", "hf", "deepspeed", "gpu", cwd=tmp_path)
    assert done.stdout.splitlines()[-1] == "[([True, True], 1.0)]"


@pytest.mark.gpu
@pytest.mark.newest_torch
def test_a_library_whose_import_starts_cuda_is_left_to_the_ranks(tmp_path):
    (tmp_path / "look.py").write_text(SCRIPT)
    (tmp_path / "site").mkdir()
    # It goes round torch, which therefore does not know.
    starts_cuda = "import ctypes\nctypes.CDLL('libcuda.so.1').cuInit(0)\nopen('tried', 'w')"
    (tmp_path / "site" / "transformers.py").write_text(starts_cuda)
    paths = {"PYTHONPATH": f"{tmp_path}/site:{environment()['PYTHONPATH']}"}
    done = command(sys.executable, "look.py", "hf", "gpu", cwd=tmp_path, env=paths)
    assert (tmp_path / "tried").exists()
    assert done.stdout.splitlines()[-1] == "[([False, False], 1.0)]"
