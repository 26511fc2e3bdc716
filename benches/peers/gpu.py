"""Times attn-cuda beside cuDNN, FlashAttention and FlexAttention. See docs/performance.md."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from gpu_bridge import Bridge
from gpu_training import training_groups
from gpu_workloads import Candidate, Workload, groups

WARM_UP_MS = 5
TIMED_MS = 40
# Rates fall as a card heats up, so each burst starts after the same pause.
REST_S = 0.1


def burst(run: Candidate, calls: int, flush: torch.Tensor) -> list[float]:
    """Milliseconds for each call, between device events and with L2 flushed before it."""
    spans = [[torch.Event(enable_timing=True) for _ in range(2)] for _ in range(calls)]
    for start, end in spans:
        flush.zero_()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in spans]


def time_in_turn(candidates: dict[str, Candidate], rounds: int) -> dict[str, float]:
    """Each candidate's median milliseconds, as the median of its rounds."""
    flush = torch.empty(64 << 20, dtype=torch.int32, device="cuda")
    rough = {name: min(burst(run, 2, flush)) + 0.1 for name, run in candidates.items()}
    medians: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(rounds):
        for name, run in candidates.items():
            warm_up, timed = (max(round(ms / rough[name]), 1) for ms in (WARM_UP_MS, TIMED_MS))
            time.sleep(REST_S)
            medians[name].append(statistics.median(burst(run, warm_up + timed, flush)[warm_up:]))
    return {name: statistics.median(times) for name, times in medians.items()}


def measure(workload: Workload, bridge: Bridge, rounds: int) -> dict[str, float]:
    """Each candidate's rate: TB/s of keys and values for decode, and otherwise TFLOP/s."""
    inputs = workload.inputs()
    check = workload.checker(inputs)
    candidates = {name: workload.candidate(name, bridge, inputs) for name in workload.peers}
    for name, run in candidates.items():
        check(name, run())
    work = workload.work(inputs)
    return {name: work / ms / 1e9 for name, ms in time_in_turn(candidates, rounds).items()}


def report(workloads: list[Workload], bridge: Bridge, rounds: int) -> dict[str, dict[str, float]]:
    results, ratios = {}, []
    for workload in workloads:
        rates = results[workload.name] = measure(workload, bridge, rounds)
        ours, *peers = rates.values()
        cells = [f"{name} {rate:.4g}" for name, rate in rates.items()]
        if peers:
            ratios.append(ours / max(peers))
            cells.append(f"ratio {ratios[-1]:.3f}")
        print(f"  {workload.name:<26}" + ", ".join(cells), flush=True)
    if ratios:
        print(f"  geometric mean {statistics.geometric_mean(ratios):.3f}, worst {min(ratios):.3f}")
    return results


def run_groups(
    description: str | None,
    names: list[str],
    measure_group: Callable[[str, Bridge, int], dict[str, dict[str, float]]],
) -> None:
    """Measures the groups that the command line names, and saves the figures after each."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("groups", nargs="*", choices=names, help="default: all")
    parser.add_argument("--bridge", type=Path, default="target/release/examples/libpeer_bridge.so")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="where to save the figures")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    bridge, results = Bridge(arguments.bridge.resolve()), {}
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for group in arguments.groups or names:
        print(group)
        results[group] = measure_group(group, bridge, arguments.rounds)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")


def main() -> None:
    workloads = groups()
    workloads |= training_groups(workloads)
    run_groups(
        __doc__,
        list(workloads),
        lambda group, bridge, rounds: report(workloads[group], bridge, rounds),
    )


if __name__ == "__main__":
    main()
