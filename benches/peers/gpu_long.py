"""Runs both passes over 1,048,576 causal tokens, and checks sampled rows. See docs/training.md."""

import argparse
import time
from pathlib import Path

import torch
from gpu_bridge import Bridge, Training
from gpu_training import Backward

SAMPLES = 32


def exact_rows(inputs: list[torch.Tensor], rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """One head's output and dQ on some rows, by f64 autograd."""
    q, k, v, d_out = inputs
    queries = q[rows].requires_grad_()
    hidden = torch.arange(len(k), device="cuda") > rows[:, None]
    out = (queries @ k.T * k.shape[1] ** -0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v
    return out.detach(), torch.autograd.grad(out, queries, d_out[rows])[0]


def exact_keys(inputs: list[torch.Tensor], keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """One head's dK and dV on some keys, in f64.

    They need every row's output and LSE, which would take too long in f64, and come from
    FlashAttention-2.
    """
    q, k, v, d_out = inputs
    narrowed = (tensor.bfloat16()[None, None] for tensor in (q, k, v))
    out, lse, *_ = torch.ops.aten._scaled_dot_product_flash_attention(*narrowed, is_causal=True)
    scale = k.shape[1] ** -0.5
    hidden = torch.arange(len(q), device="cuda") < keys[:, None]
    weights = (k[keys] @ q.T * scale - lse[0, 0]).masked_fill(hidden, -torch.inf).exp()
    d_scores = weights * (v[keys] @ d_out.T - (d_out * out[0, 0]).sum(-1))
    return d_scores @ q * scale, weights @ d_out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bridge", type=Path, default="target/release/examples/libpeer_bridge.so")
    parser.add_argument("--length", type=int, default=1 << 20)
    arguments = parser.parse_args()
    length = arguments.length

    torch.manual_seed(0)
    workload = Backward(f"{length} tokens", 1, (8, 8), (length, length), 128, [])
    *inputs, d_out = workload.inputs()
    ours = Training(Bridge(arguments.bridge.resolve()), inputs, d_out, causal=True)
    torch.cuda.synchronize()
    start = time.perf_counter()
    gradients = ours.backward()
    torch.cuda.synchronize()
    print(f"backward: {time.perf_counter() - start:.1f} s")

    head = [tensor[0, :, -1].double() for tensor in (*inputs, d_out)]
    # The first row's dQ is 0, which has no relative error.
    places = torch.linspace(1, length - 1, SAMPLES, dtype=torch.float64, device="cuda").long()
    exact = (*exact_rows(head, places), *exact_keys(head, places))
    results = (ours.forward.out, *gradients)
    for name, result, wanted in zip(("out", "dQ", "dK", "dV"), results, exact, strict=True):
        # Early rows are far larger than late ones, so each is scaled to count alike.
        sizes = wanted.norm(dim=1, keepdim=True)
        error = workload.compare(name, result, result[0, places, -1] / sizes, wanted / sizes)
        print(f"{name}: relative error {error:.1e} on {SAMPLES} rows")


if __name__ == "__main__":
    main()
