"""Times all-MiniLM-L6-v2's architecture in PyTorch on a GPU. See docs/performance-fusion.md.

The model is written out here. Under `torch.compile`, the one in `transformers` builds an attention
mask even where it is given none, and with a mask PyTorch cannot take its fastest attention kernel.
"""

import argparse
import statistics
from collections.abc import Callable

import torch
from gpu import burst
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY, LENGTH, WIDTH, HEADS, INNER, LAYERS = 30_522, 512, 384, 12, 1536, 6
EPSILON = 1e-12
WARM_UP_CALLS = 3
TIMED_CALLS = 20


class Embeddings(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.words, self.types = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(2, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.norm = nn.LayerNorm(WIDTH, EPSILON)

    def forward(self, tokens: tuple[Tensor, Tensor]) -> Tensor:
        ids, types = tokens
        out: Tensor = self.norm(self.words(ids) + self.types(types) + self.positions)
        return out


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, INNER), nn.Linear(INNER, WIDTH)
        self.first_norm, self.second_norm = (nn.LayerNorm(WIDTH, EPSILON) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            project(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = self.first_norm(x + self.out(attended))
        out: Tensor = self.second_norm(x + self.down(functional.gelu(self.up(x))))
        return out


def graphed(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """The same kernels as a CUDA graph, which takes the host's speed out of the figure."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run()

    def replay() -> Tensor:
        graph.replay()
        return out

    return replay


def main() -> None:
    torch.set_grad_enabled(False)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile")
    arguments = parser.parse_args()

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)
    with torch.device("cuda"):
        model = nn.Sequential(Embeddings(), *(Layer() for _ in range(LAYERS))).bfloat16().eval()
        ids = torch.randint(VOCABULARY, (arguments.batch, LENGTH))
        flush = torch.empty(64 << 20, dtype=torch.int32)
    tokens = (ids, torch.zeros_like(ids))

    def run() -> Tensor:
        out: Tensor = model(tokens)
        return out

    def median_ms(run: Callable[[], Tensor]) -> float:
        return statistics.median(burst(run, WARM_UP_CALLS + TIMED_CALLS, flush)[WARM_UP_CALLS:])

    def report(name: str) -> None:
        print(f"{name}: {median_ms(run):.3f} ms", flush=True)
        print(f"{name}, as a CUDA graph: {median_ms(graphed(run)):.3f} ms", flush=True)

    report("eager")
    if not arguments.eager_only:
        # The layers share one compilation. Each ends in a norm, so little could fuse across them.
        for part in model:
            part.compile()
        report("torch.compile")


if __name__ == "__main__":
    main()
