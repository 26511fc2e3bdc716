"""Times attn-kit's CPU backend against PyTorch and the host's ceilings, and prints Markdown.

    cargo build --release --features cli
    cargo build --release -p attn-cpu --example ceilings
    python benches/peers/cpu.py

The candidates of each row run in turn, once a round. A time is the median of the rounds' medians,
and a ratio is the median of the rounds' ratios, so a slow spell of the host touches both its sides.
"""

import argparse
import json
import math
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

RELEASE = Path(__file__).resolve().parents[2] / "target" / "release"
HALVES = ["f16", "bf16"]


@dataclass(frozen=True)
class Shape:
    heads: int
    kv_heads: int
    queries: int
    keys: int
    size: int
    causal: bool = False

    def __str__(self) -> str:
        if self.queries == 1:
            return f"heads {self.heads}/{self.kv_heads}, Lk{self.keys} D{self.size}"
        return f"L{self.queries} D{self.size}" + (" causal" if self.causal else "")

    def gigaflop(self) -> float:
        kept = (self.keys + 1) / 2 if self.causal else self.keys
        return 4 * self.heads * self.queries * kept * self.size / 1e9

    def kv_bytes(self, dtype: str) -> int:
        return 2 * self.kv_heads * self.keys * self.size * (2 if dtype in HALVES else 4)


PREFILL = [
    Shape(8, 8, 512, 512, 64),
    Shape(8, 8, 2048, 2048, 64),
    Shape(8, 8, 2048, 2048, 64, causal=True),
    Shape(8, 8, 4096, 4096, 128, causal=True),
]
BACKWARD = [Shape(8, 8, 1024, 1024, 64), Shape(8, 8, 1024, 1024, 64, causal=True)]
DECODE = [Shape(32, 8, 1, 8192, 128), Shape(9, 3, 1, 2048, 64)]
MASKED = Shape(4, 4, 8192, 8192, 64)
MASKS = {
    "Causal": ["--causal"],
    "Causal window of 1,024": ["--window", "1023,0"],
    "Causal documents": ["--mask", "documents"],
    "Causal, as a user's expression": ["--mask", "causal-expr"],
    "Causal documents, as a boolean tensor": ["--mask", "dense"],
    "Causal, softcap 50": ["--causal", "--softcap", "50"],
}

Candidate = Callable[[], float]


def run_json(command: Iterable[object]) -> dict[str, Any]:
    return dict(json.loads(subprocess.check_output([str(word) for word in command])))


def median_seconds(work: Callable[[], object]) -> float:
    """Over about a second."""
    times: list[float] = []
    end = time.perf_counter() + 1
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def pytorch_seconds(shape: Shape) -> float:
    """The forward pass, in f32. A group's heads are folded into rows."""
    rows = shape.queries * shape.heads // shape.kv_heads
    q = torch.randn(1, shape.kv_heads, rows, shape.size)
    k, v = (torch.randn(1, shape.kv_heads, shape.keys, shape.size) for _ in "kv")
    with torch.inference_mode():
        out = scaled_dot_product_attention(q, k, v, is_causal=shape.causal)
        # The last row sees every key, causal or not.
        weights = (q[:, :, -1:] @ k.mT / math.sqrt(shape.size)).softmax(-1)
        torch.testing.assert_close(out[:, :, -1:], weights @ v, atol=1e-4, rtol=1e-4)
        return median_seconds(lambda: scaled_dot_product_attention(q, k, v, is_causal=shape.causal))


def pytorch_backward_seconds(shape: Shape) -> float:
    """The backward pass alone, in f32, with as many heads and keys as query heads and rows."""
    sizes = (1, shape.heads, shape.queries, shape.size)
    q, k, v = (torch.randn(sizes, requires_grad=True) for _ in "qkv")
    out = scaled_dot_product_attention(q, k, v, is_causal=shape.causal)
    d_out = torch.randn(sizes)
    return median_seconds(lambda: torch.autograd.grad(out, (q, k, v), d_out, retain_graph=True))


def ratio(rates: list[float], baseline: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(rates, baseline, strict=True))


def print_row(*cells: object) -> None:
    print("|", " | ".join(str(cell) for cell in cells), "|", flush=True)


def print_heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    print_row(*columns)
    print("|" + "---|" * len(columns))


@dataclass(frozen=True)
class Bench:
    cli: Path
    ceilings: Path
    rounds: int

    def ours(self, shape: Shape, dtype: str, field: str, *options: str) -> Candidate:
        sizes = [1, shape.heads, shape.kv_heads, shape.queries, shape.keys, shape.size]
        command = [self.cli, "bench", "--backend", "cpu", "--json", "--dtype", dtype, *options]
        command += ["--shape", ",".join(map(str, sizes))] + ["--causal"] * shape.causal
        return lambda: float(run_json(command)[field]) * (1000 if field == "tflops" else 1)

    def in_turn(self, candidates: dict[str, Candidate]) -> dict[str, list[float]]:
        rounds = [{name: run() for name, run in candidates.items()} for _ in range(self.rounds)]
        return {name: [rates[name] for rates in rounds] for name in candidates}

    def prefill_row(self, shape: Shape) -> float:
        rates = self.in_turn(
            {
                "PyTorch": lambda: shape.gigaflop() / pytorch_seconds(shape),
                "ceiling": lambda: run_json([self.ceilings])["fma_gflops"],
                **{dtype: self.ours(shape, dtype, "tflops") for dtype in ["f16", "f32", "bf16"]},
            }
        )
        gain = ratio(rates["f32"], rates["PyTorch"])
        print_row(
            shape,
            *(f"{statistics.median(rates[name]):.0f}" for name in ["f32", "PyTorch"]),
            f"{gain:.2f}",
            f"{ratio(rates['f32'], rates['ceiling']):.0%}"
            f" of {statistics.median(rates['ceiling']):.0f}",
            *(f"{ratio(rates[dtype], rates['f32']):.2f}" for dtype in HALVES),
        )
        return gain

    def prefill(self) -> None:
        columns = ["Ours", "PyTorch", "Ratio", "Of the FMA ceiling", "f16 / f32", "bf16 / f32"]
        print_heading("Prefill, B1 H8, f32, GFLOP/s", "Shape", *columns)
        gains = [self.prefill_row(shape) for shape in PREFILL]
        print(f"\nGeometric mean over PyTorch: {statistics.geometric_mean(gains):.2f}")

    def backward_row(self, shape: Shape) -> None:
        rates = self.in_turn(
            {
                "Ours": self.ours(shape, "f32", "tflops", "--backward"),
                "PyTorch": lambda: 2.5 * shape.gigaflop() / pytorch_backward_seconds(shape),
            }
        )
        medians = (f"{statistics.median(each):.0f}" for each in rates.values())
        print_row(shape, *medians, f"{ratio(rates['Ours'], rates['PyTorch']):.2f}")

    def backward(self) -> None:
        print_heading("Backward, B1 H8, f32, GFLOP/s", "Shape", "Ours", "PyTorch", "Ratio")
        for shape in BACKWARD:
            self.backward_row(shape)

    def decode_rows(self, shape: Shape) -> None:
        def read(dtype: str) -> Candidate:
            return lambda: run_json([self.ceilings, shape.kv_bytes(dtype)])["read_gb_per_s"][0]

        candidates = {"PyTorch": lambda: shape.kv_bytes("f32") / 1e9 / pytorch_seconds(shape)}
        for dtype in ["f32", *HALVES]:
            candidates[dtype] = self.ours(shape, dtype, "kv_gb_per_s")
            candidates[f"read {dtype}"] = read(dtype)
        rates = self.in_turn(candidates)
        for dtype in ["f32", *HALVES]:
            ours, ceiling = statistics.median(rates[dtype]), rates[f"read {dtype}"]
            peer = [
                f"{statistics.median(rates['PyTorch']):.1f}",
                f"{ratio(rates['f32'], rates['PyTorch']):.2f}",
            ]
            print_row(
                shape,
                dtype,
                f"{shape.kv_bytes(dtype) / ours / 1e3:.0f}",
                f"{ours:.1f}",
                *(peer if dtype == "f32" else ["", ""]),
                f"{ratio(rates[dtype], ceiling):.0%} of {statistics.median(ceiling):.0f}",
            )

    def decode(self) -> None:
        columns = ["Type", "µs", "Ours", "PyTorch", "Ratio", "Of a plain read"]
        print_heading("Decode, B1, GB/s of K and V", "Shape", *columns)
        for shape in DECODE:
            self.decode_rows(shape)

    def masks(self) -> None:
        title = f"Masks, B1 H{MASKED.heads} {MASKED}, f32, GFLOP/s on kept scores"
        print_heading(title, "Mask", "Ours", "Over causal")
        rates = self.in_turn(
            {name: self.ours(MASKED, "f32", "tflops", *flags) for name, flags in MASKS.items()}
        )
        for name, each in rates.items():
            print_row(name, f"{statistics.median(each):.0f}", f"{ratio(each, rates['Causal']):.2f}")


def main() -> None:
    tables = {
        "prefill": Bench.prefill,
        "backward": Bench.backward,
        "decode": Bench.decode,
        "masks": Bench.masks,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--table", choices=tables, action="append", help="default: all of them")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--cli", type=Path, default=RELEASE / "attn-kit")
    parser.add_argument("--ceilings", type=Path, default=RELEASE / "examples" / "ceilings")
    arguments = parser.parse_args()
    for program in [arguments.cli, arguments.ceilings]:
        if not program.is_file():
            parser.error(f"{program} is not built; --help has the commands")

    torch.manual_seed(0)
    probe = [arguments.cli, "bench", "--backend", "cpu", "--json", "--shape", "1,1,1,64,64,64"]
    print(f"attn-kit: {run_json(probe)['device']}")
    print(f"PyTorch {torch.__version__}: {torch.get_num_threads()} threads")
    bench = Bench(arguments.cli, arguments.ceilings, arguments.rounds)
    for name in arguments.table or tables:
        tables[name](bench)


if __name__ == "__main__":
    main()
