"""The compiled kernels that vLLM 0.5.3 calls for a Llama model, in plain torch, so that it needs no GPU.

install.sh links this file as the module vllm._C. Like the kernels, each function writes into its arguments.
"""

import torch


def silu_and_mul(out, x):
    gate, up = x.chunk(2, dim=-1)
    out.copy_(torch.nn.functional.silu(gate) * up)


def rms_norm(out, x, weight, epsilon):
    x = x.float()
    out.copy_(x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight)


def fused_add_rms_norm(x, residual, weight, epsilon):
    rms_norm(x, residual.add_(x), weight, epsilon)


def rotary_embedding(positions, query, key, head_size, cos_sin, is_neox):
    cos, sin = cos_sin[positions].unsqueeze(-2).chunk(2, dim=-1)
    for x in (query, key):
        x = x.unflatten(-1, (-1, head_size))[..., : cos_sin.shape[-1]]
        a, b = x.chunk(2, dim=-1) if is_neox else (x[..., ::2], x[..., 1::2])
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin


def reshape_and_cache(key, value, key_cache, value_cache, slots, *_):
    # Only this file reads the inside of a block, so it can use the simplest layout: token, head, channel.
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache.view(-1, *new.shape[1:])[slots] = new


def copy_blocks(key_caches, value_caches, pairs):
    for cache in (*key_caches, *value_caches):
        cache[pairs[:, 1]] = cache[pairs[:, 0]]


def paged_attention_v1(out, query, keys, values, kv_heads, scale, tables, lengths, block_size, _, alibi, *__):
    if alibi is not None:
        raise NotImplementedError("The stand-in has no ALiBi.")
    head_size = query.shape[-1]
    for i, length in enumerate(lengths.tolist()):
        blocks = tables[i, : (length + block_size - 1) // block_size]
        k, v = (
            cache.index_select(0, blocks).view(-1, kv_heads, head_size)[:length].transpose(0, 1)
            for cache in (keys, values)
        )
        scores = query[i].view(kv_heads, -1, head_size) @ k.mT * scale
        out[i] = (scores.softmax(-1) @ v).flatten(0, 1)


def paged_attention_v2(out, _sums, _maxima, _partial, *arguments):
    # It differs only in how it divides a long context among a GPU's threads.
    paged_attention_v1(out, *arguments)


for kernel in (
    silu_and_mul,
    rms_norm,
    fused_add_rms_norm,
    rotary_embedding,
    paged_attention_v1,
    paged_attention_v2,
):
    setattr(torch.ops._C, kernel.__name__, kernel)
for kernel in (reshape_and_cache, copy_blocks):
    setattr(torch.ops._C_cache_ops, kernel.__name__, kernel)
