"""The GPU workloads: each one's inputs, its exact result on sampled rows, and its candidates."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from gpu_bridge import Bridge, Job
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

# It gives the output, or in training the gradients.
Candidate = Callable[[], Any]

# The largest relative error that rounding to each input type explains.
ALLOWED_ERROR = {torch.float32: 3e-6, torch.bfloat16: 6e-3, torch.float8_e4m3fn: 6e-2}


@dataclass
class Workload:
    """A problem on normal random inputs, stored as [B, L, H, D]."""

    name: str
    batch: int
    heads: tuple[int, int]
    lengths: tuple[int, int]
    head_size: int
    peers: list[str]
    options: dict[str, Any] = field(default_factory=dict)
    dtype: torch.dtype = torch.bfloat16

    def inputs(self) -> list[torch.Tensor]:
        shapes = [(self.batch, self.lengths[n], self.heads[n], self.head_size) for n in (0, 1, 1)]
        return [torch.randn(shape, device="cuda").to(self.dtype) for shape in shapes]

    def predicate(self) -> Callable[..., torch.Tensor]:
        """The mask, in the form that FlexAttention takes."""
        options = self.options
        lengths = options.get("documents")
        if "bounds" in options:
            lengths = [end - start for start, end in itertools.pairwise(options["bounds"])]
        if lengths:
            document = torch.repeat_interleave(torch.tensor(lengths, device="cuda"))
        if "blocks" in options:
            rows = torch.tensor(options["blocks"], device="cuda")
            blocks = torch.zeros(len(rows), len(rows), dtype=torch.bool, device="cuda")
            blocks.scatter_(1, rows, True)
        is_causal = options.get("causal") or options.get("causal_expression")

        def keeps(_batch: Any, _head: Any, q: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
            kept = kv <= q if is_causal else q + kv >= 0
            if "window_left" in options:
                kept = kept & (q - kv <= options["window_left"])
            if lengths:
                kept = kept & (document[q] == document[kv])
            if "blocks" in options:
                kept = kept & blocks[q // 128, kv // 128]
            return kept

        return keeps

    def mask(self) -> torch.Tensor:
        q, kv = (torch.arange(length, device="cuda") for length in self.lengths)
        return self.predicate()(None, None, q[:, None], kv[None])

    def work(self, inputs: list[torch.Tensor]) -> float:
        """What a rate counts: bytes of keys and values for decode, and otherwise FLOPs."""
        return inputs[1].nbytes + inputs[2].nbytes if self.lengths[0] == 1 else self.flops()

    def flops(self) -> int:
        return 4 * self.batch * self.heads[0] * self.head_size * int(self.mask().sum())

    def checker(self, inputs: list[torch.Tensor]) -> Callable[..., None]:
        """Compares an output with f64 attention, on 64 rows of the last sequence."""
        q, k, v = inputs
        rows = torch.linspace(0, self.lengths[0] - 1, 64, device="cuda").long()
        queries = q[-1].double()[rows].unflatten(1, (self.heads[1], -1))
        scores = torch.einsum("ihgd,jhd->hgij", queries, k[-1].double()) * self.head_size**-0.5
        if cap := self.options.get("softcap"):
            scores = cap * torch.tanh(scores / cap)
        weights = scores.masked_fill(~self.mask()[rows], -torch.inf).softmax(-1)
        exact = torch.einsum("hgij,jhd->ihgd", weights, v[-1].double()).flatten(1, 2)

        def check(name: str, out: torch.Tensor) -> None:
            self.compare(name, out, out[-1, rows], exact)

        return check

    def compare(
        self, name: str, whole: torch.Tensor, part: torch.Tensor, exact: torch.Tensor
    ) -> float:
        """The relative error of part of a result, which must be small, with the whole finite."""
        error = float((part.double() - exact).norm() / exact.norm())
        if not (error <= ALLOWED_ERROR[self.dtype] and whole.isfinite().all()):
            raise AssertionError(f"{name} is wrong on {self.name}: error {error:.1e}")
        return error

    def candidate(self, name: str, bridge: Bridge, inputs: list[torch.Tensor]) -> Candidate:
        q, k, v = inputs
        match name:
            case "attn-kit":
                return Job(bridge, q, k, v, **self.options)
            case "attn-kit mma":
                return Job(bridge, q, k, v, family="mma", **self.options)
            case "attn-kit, mask as a tensor":
                return Job(bridge, q, k, v, keep=self.mask())
            case "FlashAttention-3":
                return self.flash_attention_3(q, k, v)
            case "FlexAttention":
                return self.flex(q, k, v)
        return self.sdpa(name, q, k, v)

    def sdpa(self, name: str, *inputs: torch.Tensor) -> Candidate:
        backend = {
            "cuDNN": SDPBackend.CUDNN_ATTENTION,
            "FlashAttention-2": SDPBackend.FLASH_ATTENTION,
            "PyTorch": SDPBackend.EFFICIENT_ATTENTION,
        }[name]
        q, k, v = (tensor.transpose(1, 2) for tensor in inputs)
        causal, grouped = self.options.get("causal", False), self.heads[0] != self.heads[1]

        def run() -> torch.Tensor:
            with sdpa_kernel(backend):
                out = scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)
            return out.transpose(1, 2)

        return run

    def flash_attention_3(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Candidate:
        from fa3_fwd_interface import _flash_attn_forward as forward

        options = {"causal": self.options.get("causal", False)}
        if self.lengths[0] < self.lengths[1]:
            options["num_splits"] = 0
        if "bounds" not in self.options:
            return lambda: forward(q, k, v, **options)[0]
        bounds = torch.tensor(self.options["bounds"], dtype=torch.int32, device="cuda")
        longest = int(bounds.diff().max())
        options |= {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds}
        options |= {"max_seqlen_q": longest, "max_seqlen_k": longest}
        return lambda: forward(q[0], k[0], v[0], **options)[0][None]

    def flex(self, *inputs: torch.Tensor) -> Candidate:
        q, k, v = (tensor.transpose(1, 2) for tensor in inputs)
        blocks = create_block_mask(self.predicate(), None, None, *self.lengths)
        cap = self.options.get("softcap")
        change = (lambda score, *_: cap * torch.tanh(score / cap)) if cap else None
        compiled = torch.compile(flex_attention, dynamic=False)
        return lambda: compiled(q, k, v, score_mod=change, block_mask=blocks).transpose(1, 2)


def forward_shapes(head_sizes: list[int], peers: list[str]) -> list[Workload]:
    return [
        Workload(
            f"D{size} L{length // 1024}k {'causal' if causal else 'full'}",
            16384 // length,
            (2048 // size, 2048 // size),
            (length, length),
            size,
            peers,
            {"causal": causal},
        )
        for size, length, causal in itertools.product(
            head_sizes, [1024, 4096, 16384], [False, True]
        )
    ]


def groups() -> dict[str, list[Workload]]:
    """Every workload. Ratios are of each one's first candidate over the best of the others."""
    ours, fa3, causal = "attn-kit", "FlashAttention-3", {"causal": True}
    documents = [4000, 300, 2500, 1200, 5000, 84, 2300, 1000]
    ragged = causal | {"bounds": [0, *itertools.accumulate(documents)]}
    blocks = [sorted(random.Random(row).sample(range(128), 13)) for row in range(128)]

    def long(name: str, peers: list[str], options: dict[str, Any], **rest: Any) -> Workload:
        return Workload(name, 1, (16, 16), (16384, 16384), 128, peers, options, **rest)

    flex = [ours, "FlexAttention"]
    return {
        "forward": forward_shapes([64, 128, 256], [ours, "cuDNN", fa3]),
        "mma": forward_shapes([64, 128], ["attn-kit mma", "FlashAttention-2"]),
        "other": [
            Workload("heads 32/8 L8k causal", 2, (32, 8), (8192, 8192), 128, [ours, fa3], causal),
            Workload("256 queries on 32k keys", 1, (8, 8), (256, 32768), 128, [ours, fa3]),
            long("ragged causal", [ours, fa3], ragged),
            long("fp8 L16k full", [ours, fa3], {}, dtype=torch.float8_e4m3fn),
            long("fp8 L16k causal", [ours, fa3], causal, dtype=torch.float8_e4m3fn),
            Workload(
                "f32 L4k", 4, (16, 16), (4096, 4096), 128, [ours, "PyTorch"], {}, torch.float32
            ),
        ],
        "flex": [
            long("causal", flex, causal),
            long("causal window of 1024", flex, causal | {"window_left": 1024}),
            long("causal documents", flex, causal | {"documents": documents}),
            long("causal softcap 50", flex, causal | {"softcap": 50.0}),
        ],
        "sparse": [
            long("dense", [ours], {}),
            long("random blocks at 10%", [ours], {"blocks": blocks}),
            long("causal", [ours], causal),
            long("causal as an expression", [ours], {"causal_expression": True}),
            long(
                "causal documents",
                ["attn-kit, mask as a tensor"],
                causal | {"documents": documents},
            ),
        ],
        "decode": [
            Workload(
                f"{batch} x {keys // 1024}k", batch, (32, 8), (1, keys), 128, [ours, "cuDNN", fa3]
            )
            for batch, keys in [(1, 32768), (1, 131072), (16, 4096), (64, 8192)]
        ],
    }
