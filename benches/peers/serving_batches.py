"""Batches over a paged cache, their exact results, and attn-cuda's steps on them."""

import ctypes
import itertools
import json
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from gpu_bridge import Bridge, describe

# The largest relative error that rounding to the queries' type explains.
ALLOWED_ERROR = {torch.float32: 3e-6, torch.float16: 8e-4, torch.bfloat16: 6e-3}
LARGEST_CODE = {torch.float8_e4m3fn: 448, torch.int8: 127}


@dataclass
class Batch:
    """Packed queries [1, H, tokens, D], and pools [pages, H, slots, D] with shuffled pages."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    tables: list[list[int]]
    lens: list[int]
    bounds: list[int]
    scales: list[torch.Tensor] | None = None

    @staticmethod
    def random(
        lens: list[int],
        queries: int | list[int] = 1,
        page_size: int = 16,
        heads: tuple[int, int] = (32, 8),
        head_size: int = 128,
        latent_size: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> "Batch":
        """With a `latent_size`, the values are that many first features of the keys."""
        counts = [queries] * len(lens) if isinstance(queries, int) else queries
        bounds = [0, *itertools.accumulate(counts)]
        ends = [0, *itertools.accumulate(math.ceil(n / page_size) for n in lens)]
        order = torch.randperm(ends[-1]).tolist()
        tables = [order[start:end] for start, end in itertools.pairwise(ends)]
        q = torch.randn(1, bounds[-1], heads[0], head_size, device="cuda", dtype=dtype)
        k = torch.randn(ends[-1], heads[1], page_size, head_size, device="cuda", dtype=dtype)
        v = k[..., :latent_size] if latent_size else torch.randn_like(k)
        return Batch(q.transpose(1, 2), k, v, tables, lens, bounds)

    def has_latent(self) -> bool:
        return bool(self.v.data_ptr() == self.k.data_ptr())

    def quantised(self, dtype: torch.dtype) -> "Batch":
        """The same batch with 8-bit codes, and a scale for each token and head."""
        codes, scales = [], []
        for pool in (self.k, self.v):
            scales.append(pool.abs().amax(-1, keepdim=True).float() / LARGEST_CODE[dtype])
            scaled = pool / scales[-1]
            codes.append((scaled.round() if dtype == torch.int8 else scaled).to(dtype))
        if self.has_latent():
            codes[1], scales[1] = codes[0][..., : self.v.shape[3]], scales[0]
        return replace(self, k=codes[0], v=codes[1], scales=scales)

    def bytes_read(self) -> int:
        features = self.k.shape[3] + (0 if self.has_latent() else self.v.shape[3])
        row_bytes = features * self.k.element_size() + (8 if self.scales else 0)
        return int(sum(self.lens) * self.k.shape[1] * row_bytes)

    def gather(self, pool: torch.Tensor, sequence: int) -> torch.Tensor:
        """One sequence's part of a pool, as [L, H, D]."""
        pages = pool[torch.tensor(self.tables[sequence], device="cuda", dtype=torch.long)]
        return pages.transpose(1, 2).flatten(0, 1)[: self.lens[sequence]]

    def unpaged(self) -> list[torch.Tensor]:
        """Q, K and V of an even batch, as [B, L, H, D]."""
        sequences = range(len(self.lens))
        k, v = (torch.stack([self.gather(pool, n) for n in sequences]) for pool in (self.k, self.v))
        return [self.q[0].transpose(0, 1).unflatten(0, (len(self.lens), -1)), k, v]

    def exact(self, sequence: int, rows: torch.Tensor) -> torch.Tensor:
        """Causal attention in f64 for some of a sequence's queries, as [rows, H, D]."""
        k, v = (self.gather(pool, sequence).double() for pool in (self.k, self.v))
        if self.scales:
            k, v = (x * self.gather(s, sequence) for x, s in zip((k, v), self.scales, strict=True))
        start, end = self.bounds[sequence : sequence + 2]
        q = self.q[0, :, start + rows].double().unflatten(0, (k.shape[1], -1))
        scores = torch.einsum("hgid,jhd->hgij", q, k) * q.shape[3] ** -0.5
        hidden = torch.arange(len(k), device="cuda") > rows[:, None] + len(k) - (end - start)
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        return torch.einsum("hgij,jhd->ihgd", weights, v).flatten(1, 2)

    def check(self, name: str, out: torch.Tensor, active: list[bool] | None = None) -> None:
        """Compares [..., H, D] outputs with f64, on 16 rows each of up to 4 sequences."""
        out = out.flatten(0, -3)
        last = len(self.lens) - 1
        for sequence in {0, last // 3, 2 * last // 3, last}:
            start, end = self.bounds[sequence : sequence + 2]
            rows = torch.linspace(0, end - start - 1, 16, device="cuda").long().unique()
            exact = self.exact(sequence, rows)
            if active:
                exact *= torch.tensor(active, device="cuda")[:, None]
            error = float((out[start + rows].double() - exact).norm() / exact.norm())
            if not (error <= ALLOWED_ERROR[self.q.dtype] and out.isfinite().all()):
                raise AssertionError(f"{name} is wrong on sequence {sequence}: error {error:.1e}")


class Step:
    """Planned causal attention. Calling it enqueues one run, and gives [tokens, H, D]."""

    handle = ctypes.c_void_p()

    def __init__(self, bridge: Bridge, batch: Batch, **options: Any) -> None:
        self.bridge, self.batch = bridge, batch
        bridge.library.serving_plan.restype = ctypes.c_void_p
        bridge.library.serving_run.restype = ctypes.c_bool
        _, heads, tokens, _ = batch.q.shape
        self.out = batch.q.new_full((tokens, heads, batch.v.shape[3]), torch.nan)
        request = {
            "q": batch.q,
            "k": batch.k,
            "v": None if batch.has_latent() else batch.v,
            "out": self.out[None].transpose(1, 2),
            "scales": batch.scales,
            "pages": (batch.tables, batch.lens),
            "query_bounds": batch.bounds,
            "causal": True,
        }
        text = json.dumps(request | options, default=describe)
        self.handle = ctypes.c_void_p(bridge.library.serving_plan(text.encode()))
        self.choice = bridge.message()
        if not self.handle:
            raise RuntimeError(self.choice)

    def __call__(self) -> torch.Tensor:
        if not self.bridge.library.serving_run(self.handle):
            raise RuntimeError(self.bridge.message())
        return self.out

    def __del__(self) -> None:
        self.bridge.library.serving_free(self.handle)
