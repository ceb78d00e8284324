"""Stands in for FlashAttention-3's package, with the two operators that torch calls."""

import torch
from testbed.emulated_gpu import attention, kernels


def _on_host(*tensors):
    torch.cuda.synchronize()
    return [kernels._host_view(tensor) for tensor in tensors]


def _forward(q, k, v, *more):
    offsets, longest, (scale, causal, left, right) = more[4], more[9], more[20:24]
    options = {"scale": scale, "window_size_left": left, "window_size_right": right}
    *qkv, offsets = _on_host(q, k, v, offsets)
    results = attention._forward(*qkv, offsets, None, longest, None, 0, causal, False, **options)
    attention.calls["flash_3"] += 1
    return *(result.cuda() for result in results[:2]), None, None


def _backward(grad, q, k, v, out, logsumexp, *more):
    offsets, longest, (scale, causal, left, right) = more[3], more[7], more[9:13]
    options = {"scale": scale, "window_size_left": left, "window_size_right": right}
    *tensors, offsets = _on_host(grad, q, k, v, out, logsumexp, offsets)
    found = attention._backward(*tensors, offsets, None, longest, None, 0, causal, **options)
    for target, gradient in zip(more, found, strict=False):
        target.copy_(gradient)


torch.ops.flash_attn_3.fwd = _forward
torch.ops.flash_attn_3.bwd = _backward
