"""Runs attn-cuda on PyTorch tensors, through the library that its `peer_bridge` example builds."""

import ctypes
import json
from pathlib import Path
from typing import Any

import torch


class Bridge:
    """The loaded library."""

    def __init__(self, path: Path) -> None:
        self.library = ctypes.CDLL(str(path))
        self.library.attn_plan.restype = ctypes.c_void_p
        self.library.attn_run.restype = ctypes.c_bool
        self.library.attn_message.restype = ctypes.c_char_p

    def message(self) -> str:
        return str(self.library.attn_message().decode())


def describe(tensor: torch.Tensor) -> dict[str, Any]:
    return {
        "pointer": tensor.data_ptr(),
        "dtype": str(tensor.dtype),
        "shape": tensor.shape,
        "strides": tensor.stride(),
    }


class Job:
    """A planned problem on [B, L, H, D] tensors. Calling it enqueues one run.

    `out` is made here, unless the problem is a backward pass, which reads it.
    """

    def __init__(
        self, bridge: Bridge, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any
    ) -> None:
        dtype = torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype
        self.out: torch.Tensor = options.pop("out", None)
        if self.out is None:
            self.out = q.new_full((*q.shape[:3], v.shape[3]), torch.nan, dtype=dtype)
        self.bridge = bridge
        self.inputs = (q, k, v, options)
        tensors = [describe(tensor.transpose(1, 2)) for tensor in (q, k, v, self.out)]
        request = json.dumps({"tensors": tensors, **options}, default=describe)
        self.handle = ctypes.c_void_p(bridge.library.attn_plan(request.encode()))
        self.choice = bridge.message()
        if not self.handle:
            raise RuntimeError(self.choice)

    def __call__(self) -> torch.Tensor:
        if not self.bridge.library.attn_run(self.handle):
            raise RuntimeError(self.bridge.message())
        return self.out

    def __del__(self) -> None:
        self.bridge.library.attn_free(self.handle)


class Training:
    """A problem's two passes. `lse` is [B, H, L], and the other tensors are [B, L, H, D]."""

    def __init__(
        self, bridge: Bridge, inputs: list[torch.Tensor], d_out: torch.Tensor, **options: Any
    ) -> None:
        q, k, v = inputs
        self.lse = q.new_empty(q.transpose(1, 2).shape[:3], dtype=torch.float32)
        self.gradients = [torch.full_like(tensor, torch.nan) for tensor in inputs]
        self.forward = Job(bridge, q, k, v, lse=self.lse, **options)
        views = [tensor.transpose(1, 2) for tensor in (d_out, *self.gradients)]
        self.job = Job(
            bridge, q, k, v, out=self.forward(), lse=self.lse, gradients=views, **options
        )

    def backward(self) -> list[torch.Tensor]:
        self.job()
        return self.gradients

    def both(self) -> list[torch.Tensor]:
        self.forward()
        return self.backward()
