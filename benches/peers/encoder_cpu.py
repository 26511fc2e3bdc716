"""Times all-MiniLM-L6-v2's architecture in PyTorch on the CPU, in f32. See docs/fusion.md."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

BATCH, LENGTH, WIDTH, HEADS, INNER, LAYERS, VOCABULARY = 4, 512, 384, 12, 1536, 6, 30_522
WARM_UP_CALLS = 2
TIMED_CALLS = 7


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in "qkv")
        self.join = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(nn.Linear(WIDTH, INNER), nn.GELU(), nn.Linear(INNER, WIDTH))
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (p(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for p in self.projections)
        # With no mask, PyTorch is free to take its fastest attention kernel.
        mixed = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = self.first_norm(self.join(mixed) + x)
        y: Tensor = self.second_norm(self.feed(x) + x)
        return y


def median_ms(model: Callable[[Tensor], object], ids: Tensor) -> float:
    times = []
    for _ in range(WARM_UP_CALLS + TIMED_CALLS):
        start = time.perf_counter()
        model(ids)
        times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times[WARM_UP_CALLS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile")
    arguments = parser.parse_args()

    torch.set_grad_enabled(False)
    layers = (Layer() for _ in range(LAYERS))
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH), *layers).eval()
    ids = torch.randint(VOCABULARY, (BATCH, LENGTH))
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"eager: {median_ms(model, ids):.1f} ms", flush=True)
    if not arguments.eager_only:
        print(f"torch.compile: {median_ms(torch.compile(model), ids):.1f} ms")


if __name__ == "__main__":
    main()
