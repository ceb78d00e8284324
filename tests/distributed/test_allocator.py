"""How CUDA's allocator is set up."""

import os

import pytest
import torch
from testbed.helpers import on_ranks

from trainer.distributed.world import choose_device

pytestmark = pytest.mark.emulated


def has_expandable_segments(variables):
    os.environ.update(variables)
    tensor = torch.ones(1 << 20, device=choose_device("cuda", 0))
    assert tensor.sum() == 1 << 20
    return {segment["is_expandable"] for segment in torch.cuda.memory_snapshot()}


@pytest.mark.parametrize(
    ("variables", "expandable"),
    [
        ({}, True),
        ({"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:512"}, False),
        ({"PYTORCH_ALLOC_CONF": "max_split_size_mb:512"}, False),
        ({"EMULATED_GPU_VIRTUAL": "1"}, False),
    ],
)
def test_segments_are_expandable_unless_the_user_or_the_gpu_says_no(variables, expandable):
    assert on_ranks(1, has_expandable_segments, variables) == [{expandable}]
