"""Times attn-cuda's serving kernels, beside cuDNN and FlashAttention-3 where they can run.

See docs/performance-serving.md.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from gpu import REST_S, run_groups, time_in_turn
from gpu_bridge import Bridge
from gpu_workloads import Candidate, Workload
from serving_batches import Batch, Step

PEERS = ["cuDNN", "FlashAttention-3"]
GRAPH_REPLAYS = 200


@dataclass
class Bench:
    """Checks and times candidates, and keeps their microseconds by workload."""

    bridge: Bridge
    rounds: int
    results: dict[str, dict[str, float]] = field(default_factory=dict)

    def step(self, batch: Batch, active: list[bool] | None = None, **options: object) -> Step:
        step = Step(self.bridge, batch, active_heads=active, **options)
        batch.check(step.choice, step(), active)
        return step

    def unpaged(self, batch: Batch, names: list[str]) -> dict[str, Candidate]:
        inputs = q, k, _ = batch.unpaged()
        lengths = (q.shape[1], k.shape[1])
        options = {"causal": q.shape[1] > 1}
        workload = Workload("", len(q), (q.shape[2], k.shape[2]), lengths, q.shape[3], [], options)
        candidates = {name: workload.candidate(name, self.bridge, inputs) for name in names}
        for name, run in candidates.items():
            batch.check(name, run())
        return candidates

    def record(self, name: str, times: dict[str, float]) -> list[float]:
        self.results[name] = times
        print(f"  {name:<30}" + ", ".join(f"{key} {us:.1f} us" for key, us in times.items()))
        return list(times.values())

    def time(self, name: str, candidates: dict[str, Candidate]) -> list[float]:
        times = time_in_turn(candidates, self.rounds)
        return self.record(name, {key: ms * 1e3 for key, ms in times.items()})


def conclude(text: str) -> None:
    print(f"    {text}", flush=True)


def decode(bench: Bench) -> None:
    ratios = []
    for sequences, keys in [(1, 32768), (1, 131072), (16, 4096), (64, 8192)]:
        batch = Batch.random([keys] * sequences)
        unpaged = bench.unpaged(batch, ["attn-kit", *PEERS])
        paged, _, *peers = bench.time(
            f"decode {sequences} x {keys // 1024}k", {"paged": bench.step(batch), **unpaged}
        )
        ratios.append(min(peers) / paged)
        conclude(f"{batch.bytes_read() / paged / 1e6:.2f} TB/s, {ratios[-1]:.3f} of the best peer")
    conclude(f"geometric mean {statistics.geometric_mean(ratios):.3f}")


def replay_time(replay: Callable[[], object], rounds: int) -> float:
    """Microseconds for each of many replays in a row, with a warm cache."""
    spin: Callable[[int], None] = torch.cuda._sleep
    times = []
    for _ in range(rounds + 1):
        time.sleep(REST_S)
        start, end = (torch.Event(enable_timing=True) for _ in range(2))
        # Lets the host get ahead, as it does in a model.
        spin(10_000_000)
        start.record()
        for _ in range(GRAPH_REPLAYS):
            replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / GRAPH_REPLAYS)
    return float(statistics.median(times[1:]))


def graph(bench: Bench) -> None:
    batch = Batch.random([2048])
    peers = bench.unpaged(batch, PEERS)
    for calls in (1, 16):
        replays: dict[str, Callable[[], object]] = {
            f"room for {most}": bench.step(batch, graph_calls=calls, capacity=[most, 1, 32768])
            for most in (1, 64)
        }
        for name, run in peers.items():
            captured = torch.cuda.CUDAGraph()
            with torch.cuda.graph(captured):
                for _ in range(calls):
                    run()
            replays[name] = captured.replay
        times = {name: replay_time(run, bench.rounds) / calls for name, run in replays.items()}
        bench.record(f"1 x 2k, {calls} to a graph", times)


def uneven(bench: Bench) -> None:
    geometric = [round(100 * 327.68 ** (n / 63)) for n in range(64)]
    linear = [100 + 32668 * n // 63 for n in range(64)]
    for name, ordered in [("geometric", geometric), ("linear", linear)]:
        lens = [ordered[n] for n in torch.randperm(64).tolist()]
        batches = {"uneven": Batch.random(lens), "even": Batch.random([sum(lens) // 64] * 64)}
        steps: dict[str, Candidate] = {key: bench.step(batch) for key, batch in batches.items()}
        times = bench.time(f"100 to 32k, {name}", steps)
        conclude(f"{times[1] / times[0]:.3f} of the even batch's bandwidth")


def quantised(bench: Bench) -> None:
    batch = Batch.random([8192] * 64)
    codes = (torch.float8_e4m3fn, torch.int8)
    fp8, int8 = (bench.step(batch.quantised(t)) for t in codes)
    wide, *narrow = bench.time(
        "64 x 8k by cache type", {"bf16": bench.step(batch), "fp8": fp8, "int8": int8}
    )
    conclude(f"fp8 {wide / narrow[0]:.2f} and int8 {wide / narrow[1]:.2f} times bf16")


def prefill(bench: Bench) -> None:
    for page_size in (64, 16):
        batch = Batch.random([8192] * 2, 8192, page_size)
        candidates: dict[str, Candidate] = {"paged": bench.step(batch)}
        candidates |= bench.unpaged(batch, ["attn-kit"])
        paged, unpaged = bench.time(f"prefill 2 x 8k, pages of {page_size}", candidates)
        conclude(f"{unpaged / paged:.3f} of unpaged")
    slower = {"pages of 5": Batch.random([8192] * 2, 8192, 5)}
    slower["fp8"] = batch.quantised(torch.float8_e4m3fn)
    bench.time("prefill 2 x 8k on mma", {name: bench.step(one) for name, one in slower.items()})


def mixed(bench: Bench) -> None:
    groups = {"prefill": ([4096], [2048]), "runs": ([4096] * 8, [8] * 8)}
    groups |= {"decode": ([4096] * 48, [1] * 48)}
    lens, queries = ([n for group in groups.values() for n in group[side]] for side in (0, 1))
    batches = {"together": (lens, queries), **groups}
    together, *apart = bench.time(
        "mixed batch", {name: bench.step(Batch.random(*sizes)) for name, sizes in batches.items()}
    )
    conclude(f"{sum(apart) / together:.3f} of the speed of three calls")


def latent(bench: Bench) -> None:
    batch = Batch.random([8192] * 64, 1, 64, (16, 1), 576, latent_size=512)
    (us,) = bench.time("MLA 64 x 8k", {"paged": bench.step(batch)})
    conclude(f"{batch.bytes_read() / us / 1e6:.2f} TB/s")


def prefix(bench: Bench) -> None:
    apart = Batch.random([16384 + 128] * 32)
    shared = replace(apart, tables=[apart.tables[0][:1024] + own[1024:] for own in apart.tables])
    steps: dict[str, Candidate] = {"read once": bench.step(shared, shared_prefixes=True)}
    steps |= {"same pages": bench.step(shared), "own pages": bench.step(apart)}
    once, same, own = bench.time("32 x (16k shared + 128)", steps)
    conclude(f"{own / once:.1f} times own pages, {same / once:.1f} times the same pages")


def heads(bench: Bench) -> None:
    alternate, first = [n % 2 == 0 for n in range(32)], [n < 16 for n in range(32)]
    for name, batch, active in [
        ("prefill 4 x 4k, 32/32", Batch.random([4096] * 4, 4096, 64, (32, 32)), alternate),
        ("prefill 2 x 8k, 32/8", Batch.random([8192] * 2, 8192, 64), alternate),
        ("decode 64 x 8k, 32/8", Batch.random([8192] * 64), first),
    ]:
        candidates: dict[str, Candidate] = {"all": bench.step(batch)}
        whole, half = bench.time(name, candidates | {"half": bench.step(batch, active)})
        conclude(f"{whole / half:.2f} times as fast with half the heads off")


def main() -> None:
    every = [decode, graph, uneven, quantised, prefill, mixed, latent, prefix, heads]
    groups = {group.__name__: group for group in every}

    def measure(group: str, bridge: Bridge, rounds: int) -> dict[str, dict[str, float]]:
        bench = Bench(bridge, rounds)
        groups[group](bench)
        return bench.results

    run_groups(__doc__, list(groups), measure)


if __name__ == "__main__":
    main()
