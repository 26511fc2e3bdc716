"""Saves PyTorch's results for pytorch.rs, which holds docs/from-pytorch.md to them."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

BATCH, HEADS, QUERIES, KEYS, SIZE = 2, 2, 10, 13, 4
SLOPES = torch.tensor([0.5, 0.25])


def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return score - SLOPES[h] * (q_idx - kv_idx)


def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return (kv_idx <= q_idx) & (q_idx // 4 - kv_idx // 4 < 2)


def signed_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    distance = q_idx - kv_idx
    return torch.where(distance % 3 == 1, score + distance // 4 * b, score)


def multihead(q: Tensor, k: Tensor, v: Tensor, padding: Tensor, hidden: Tensor) -> Tensor:
    """The module's attention alone: its projections are the identity."""
    width = HEADS * SIZE
    module = torch.nn.MultiheadAttention(width, HEADS, bias=False, batch_first=True)
    with torch.no_grad():
        module.in_proj_weight.copy_(torch.eye(width).repeat(3, 1))
        module.out_proj.weight.copy_(torch.eye(width))
    joined = [tensor.transpose(1, 2).flatten(2) for tensor in (q, k, v)]
    out, _ = module(*joined, key_padding_mask=padding, attn_mask=hidden)
    return out.unflatten(2, (HEADS, SIZE)).transpose(1, 2)


def main() -> None:
    torch.manual_seed(0)
    q, k, v = (torch.randn(BATCH, HEADS, length, SIZE) for length in (QUERIES, KEYS, KEYS))
    wide_q = torch.randn(BATCH, 2 * HEADS, QUERIES, SIZE)
    keep = torch.rand(BATCH, 1, QUERIES, KEYS) < 0.6
    keep[:, :, 0] = False
    bias = torch.randn(HEADS, QUERIES, KEYS, requires_grad=True)
    least = torch.where(keep, 0, torch.finfo(torch.float32).min)
    padding = torch.arange(KEYS) >= torch.tensor([[KEYS], [8]])
    hidden = torch.rand(BATCH * HEADS, QUERIES, KEYS) < 0.2

    biased = sdpa(q, k, v, attn_mask=bias)
    biased.square().sum().backward()
    block_mask = create_block_mask(mask_mod, None, None, QUERIES, KEYS, device="cpu")
    flex, aux = flex_attention(q, k, v, score_mod, block_mask, return_aux=AuxRequest(lse=True))
    tensors = {
        **{"q": q, "k": k, "v": v, "wide_q": wide_q, "bias": bias, "least": least},
        **{"keep": keep.byte(), "padding": padding.byte(), "hidden": hidden.byte()},
        "plain": sdpa(q, k, v),
        "is_causal": sdpa(q, k, v, is_causal=True),
        "lower_right": sdpa(q, k, v, attn_mask=causal_lower_right(QUERIES, KEYS)),
        "grouped": sdpa(wide_q, k, v, attn_mask=keep, scale=0.1, enable_gqa=True),
        "biased": biased,
        "d_bias": bias.grad,
        "padded_by_least": sdpa(q, k, v, attn_mask=least),
        "multihead": multihead(q, k, v, padding, hidden),
        "flex": flex,
        "flex_lse": aux.lse,
        "flex_signed": flex_attention(q, k, v, signed_mod),
    }
    saved = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    save_file(saved, Path(__file__).with_suffix(".safetensors"))


if __name__ == "__main__":
    main()
