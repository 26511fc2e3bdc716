"""Times all-MiniLM-L6-v2's architecture in PyTorch on a GPU. See docs/performance-fusion.md."""

import argparse
import statistics
from collections.abc import Callable

import torch
from transformers import BertConfig, BertModel

CONFIG = BertConfig(
    vocab_size=30_522,
    hidden_size=384,
    num_hidden_layers=6,
    num_attention_heads=12,
    intermediate_size=1536,
)
COPY_BYTES = 128 << 20
WARM_UP_CALLS = 3
TIMED_CALLS = 20


def median_ms(run: Callable[[], object]) -> float:
    """Between device events and with L2 flushed, as attn-kit's backends time themselves."""
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    calls = WARM_UP_CALLS + TIMED_CALLS
    spans = [[torch.Event(enable_timing=True) for _ in range(2)] for _ in range(calls)]
    for start, end in spans:
        flush.zero_()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    times: list[float] = [start.elapsed_time(end) for start, end in spans[WARM_UP_CALLS:]]
    return statistics.median(times)


def graphed(run: Callable[[], object]) -> Callable[[], None]:
    """The same kernels as a CUDA graph, which takes the host's speed out of the figure."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    replay: Callable[[], None] = graph.replay
    return replay


def main() -> None:
    torch.set_grad_enabled(False)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile")
    arguments = parser.parse_args()

    source = torch.randn(COPY_BYTES // 4, device="cuda")
    target = torch.empty_like(source)
    rate = 2 * COPY_BYTES / median_ms(lambda: target.copy_(source)) / 1e6
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"copy: {rate:.0f} GB/s", flush=True)

    with torch.device("cuda"):
        model = BertModel(CONFIG, add_pooling_layer=False).bfloat16().eval()
    ids = torch.randint(CONFIG.vocab_size, (arguments.batch, 512), device="cuda")
    types = torch.zeros_like(ids)

    def report(name: str, encoder: Callable[..., object]) -> None:
        def run() -> object:
            # With no mask, PyTorch is free to take its fastest attention kernel.
            return encoder(input_ids=ids, token_type_ids=types)

        print(f"{name}: {median_ms(run):.3f} ms", flush=True)
        print(f"{name}, as a CUDA graph: {median_ms(graphed(run)):.3f} ms", flush=True)

    report("eager", model)
    if not arguments.eager_only:
        report("torch.compile", torch.compile(model))


if __name__ == "__main__":
    main()
