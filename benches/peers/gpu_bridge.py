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
    """A planned problem on [B, L, H, D] tensors. Calling it enqueues one run."""

    def __init__(
        self, bridge: Bridge, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any
    ) -> None:
        dtype = torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype
        self.out = torch.full((*q.shape[:3], v.shape[3]), torch.nan, dtype=dtype, device=q.device)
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
