"""The GPU workloads that give gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from gpu_bridge import Bridge, Training
from gpu_workloads import Candidate, Workload

OUR_HINTS: dict[str, dict[str, Any]] = {
    "attn-kit": {},
    "attn-kit deterministic": {"deterministic": True},
    "attn-kit mma": {"family": "mma"},
}


@dataclass
class Backward(Workload):
    """The backward pass, alone or `with_forward`. Its last input is the output's gradient."""

    with_forward: bool = False

    def inputs(self) -> list[torch.Tensor]:
        q, k, v = super().inputs()
        return [q, k, v, torch.randn_like(q)]

    def work(self, inputs: list[torch.Tensor]) -> float:
        return (3.5 if self.with_forward else 2.5) * self.flops()

    def checker(self, inputs: list[torch.Tensor]) -> Callable[..., None]:
        """Compares gradients with f64 autograd, on the last sequence's last head. No groups."""
        q, k, v, d_out = (tensor[-1, :, -1].double().requires_grad_() for tensor in inputs)
        scores = q @ k.T * self.head_size**-0.5
        if cap := self.options.get("softcap"):
            scores = cap * torch.tanh(scores / cap)
        out = scores.masked_fill(~self.mask(), -torch.inf).softmax(-1) @ v
        exact = torch.autograd.grad(out, (q, k, v), d_out)

        def check(name: str, gradients: list[torch.Tensor]) -> None:
            for which, gradient, wanted in zip("QKV", gradients, exact, strict=True):
                self.compare(f"d{which} of {name}", gradient, gradient[-1, :, -1], wanted)

        return check

    def candidate(self, name: str, bridge: Bridge, inputs: list[torch.Tensor]) -> Candidate:
        *inputs, d_out = inputs
        hints = OUR_HINTS.get(name)
        if hints is not None:
            ours = Training(bridge, inputs, d_out, **self.options, **hints)
            return ours.both if self.with_forward else ours.backward
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        forward = super().candidate(name, bridge, leaves)
        if self.with_forward:
            return lambda: torch.autograd.grad(forward(), leaves, d_out)
        out = forward()
        return lambda: torch.autograd.grad(out, leaves, d_out, retain_graph=True)


def training_groups(forward: dict[str, list[Workload]]) -> dict[str, list[Workload]]:
    """The forward workloads that are also timed with gradients."""

    def backward(group: str, peers: list[str], lengths: set[int], **rest: bool) -> list[Workload]:
        chosen = (workload for workload in forward[group] if workload.lengths[0] in lengths)
        return [Backward(**vars(workload) | {"peers": peers} | rest) for workload in chosen]

    return {
        "backward": backward("forward", ["attn-kit", "cuDNN"], {4096, 16384}),
        "deterministic": backward("forward", ["attn-kit deterministic", "attn-kit"], {4096}),
        "backward_mma": backward("mma", ["attn-kit mma", "FlashAttention-2"], {4096}),
        "training": backward("flex", ["attn-kit", "FlexAttention"], {16384}, with_forward=True),
    }
