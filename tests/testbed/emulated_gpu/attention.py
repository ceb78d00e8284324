"""Stand-ins for cuDNN's attention and for FlashAttention, which have no CPU kernels."""

import itertools
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch

# How often each kernel has run forwards, and the shapes for which cuDNN would have built a plan.
calls = Counter()
cudnn_plans = set()
_registrations = torch.library.Library("aten", "IMPL")


def _weights(q, k, offsets, longest, is_causal, options):
    """The softmax over one dense mask, and the keys' heads repeated for each query's."""
    assert q.dtype == k.dtype != torch.float32 and q.shape[-1] % 8 == 0
    assert offsets.dtype == torch.int32 and offsets[0] == 0 and offsets[-1] == len(q)
    assert 0 < offsets.diff().min() <= offsets.diff().max() <= longest
    seen = torch.zeros(len(q), len(q), dtype=torch.bool)
    for start, stop in itertools.pairwise(offsets.tolist()):
        seen[start:stop, start:stop] = True
    left, right = (options.get(f"window_size_{side}") for side in ("left", "right"))
    if is_causal or right not in (None, -1):
        seen = seen.tril(0 if is_causal else right)
    if left not in (None, -1):
        seen = seen.triu(-left)
    scale = options.get("scale") or q.shape[-1] ** -0.5
    scores = torch.einsum("qhd,khd->hqk", q.float(), _repeated(k, q)) * scale
    scores = scores.masked_fill(~seen, -torch.inf)
    return scores.softmax(-1), scores.logsumexp(-1), scale


def _repeated(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], 1)


def _forward(q, k, v, offsets, _, longest, __, dropout, is_causal, debug, **options):
    assert not dropout
    calls["flash_varlen"] += 1
    weights, logsumexp, _ = _weights(q, k, offsets, longest, is_causal, options)
    mixed = torch.empty_like(q).copy_(torch.einsum("hqk,khd->qhd", weights, _repeated(v, q)))
    return mixed, logsumexp, torch.zeros(2), torch.zeros(()), torch.zeros(0)


def _backward(grad, q, k, v, out, _, offsets, __, longest, *more, **options):
    weights, _, scale = _weights(q, k, offsets, longest, more[2], options)
    grad = grad.float()
    d_weights = torch.einsum("qhd,khd->hqk", grad, _repeated(v, q))
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True)) * scale
    d_q = torch.einsum("hqk,khd->qhd", d_scores, _repeated(k, q))
    d_k, d_v = (
        torch.einsum("hqk,qhd->khd", a, b).unflatten(1, (k.shape[1], -1)).sum(2)
        for a, b in ((d_scores, q.float()), (weights, grad))
    )
    return tuple(torch.empty_like(x).copy_(d) for x, d in ((q, d_q), (k, d_k), (v, d_v)))


def _dense(q, k, v, bias, dropout, is_causal, scale, seed):
    """Attention over `[batch, heads, time, head size]`, by torch's reference in fp32."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(seed.flatten()[0]))
        return torch.ops.aten._scaled_dot_product_attention_math(
            *(x.float() for x in (q, k, v)), bias, dropout, is_causal, scale=scale, enable_gqa=True
        )[0]


def _dense_gradients(grad, q, k, v, *settings):
    def gradients():  # Autograd is off below the dispatcher, and on in a new thread.
        leaves = [x.detach().float().requires_grad_() for x in (q, k, v)]
        return torch.autograd.grad(_dense(*leaves, *settings), leaves, grad.float())

    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(gradients).result()
    return tuple(torch.empty_like(x).copy_(d) for x, d in zip((q, k, v), found, strict=True))


def _cudnn_results(q, k, v, *_, **__):
    """Counts a call, and allocates its results. The output is laid out like `q`."""
    calls["cudnn"] += 1
    cudnn_plans.add((q.shape, k.shape))
    logsumexp = q.new_empty(*q.shape[:3], 1, dtype=torch.float32)
    seeds = [q.new_empty((), dtype=torch.long) for _ in range(2)]
    same = q.shape[3] == v.shape[3]
    mixed = torch.empty_like(q) if same else q.new_empty(*q.shape[:3], v.shape[3])
    return mixed, logsumexp, None, None, q.shape[2], k.shape[2], *seeds, None


def _cudnn_forward(q, k, v, bias, _, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    results = _cudnn_results(q, k, v)
    results[0].copy_(_dense(q, k, v, bias, dropout, is_causal, scale, results[6].random_()))
    return results


def _cudnn_backward(grad, q, k, v, out, _, seed, offset, bias, *more, scale=None):
    return _dense_gradients(grad, q, k, v, bias, *more[-2:], scale, seed)


def _flash_forward(q, k, v, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    calls["flash"] += 1
    seed = torch.empty(2, dtype=torch.long).random_().view(torch.uint64)
    mixed = torch.empty_like(q).copy_(_dense(q, k, v, None, dropout, is_causal, scale, seed))
    unused = (torch.zeros((), dtype=torch.uint64), q.new_empty(0))
    return mixed, torch.zeros(q.shape[:3]), None, None, q.shape[2], k.shape[2], seed, *unused


def _flash_backward(grad, q, k, v, *more, scale=None):
    dropout, is_causal, seed, _ = more[-4:]
    return _dense_gradients(grad, q, k, v, None, dropout, is_causal, scale, seed)


KERNELS = {
    "_flash_attention_forward": _forward,
    "_flash_attention_backward": _backward,
    "_scaled_dot_product_flash_attention": _flash_forward,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_cudnn_attention": _cudnn_forward,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
}


def install_dry():
    """cuDNN itself cannot start without a GPU, so its attention only allocates."""

    def gradients(grad, q, k, v, *_, **__):
        return tuple(map(torch.empty_like, (q, k, v)))

    name = "_scaled_dot_product_cudnn_attention"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is replaced.
        for suffix, kernel in (("", _cudnn_results), ("_backward", gradients)):
            _registrations.impl(name + suffix, torch._disable_dynamo(kernel), "CUDA")
