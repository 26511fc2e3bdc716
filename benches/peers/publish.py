"""Rewrites the tables of docs/performance.md, and redraws its plot, from gpu.py's saved rates."""

import argparse
import json
import re
import statistics
from pathlib import Path

from matplotlib import pyplot

Rates = dict[str, dict[str, float]]

ROOT = Path(__file__).resolve().parents[2]


def figure(rate: float) -> str:
    return f"{rate:.2f}" if rate < 10 else f"{rate:.0f}"


def table(group: Rates) -> str:
    names = list(dict.fromkeys(name for rates in group.values() for name in rates))
    ratios = {}
    for workload, rates in group.items():
        ours, *peers = rates.values()
        if peers:
            ratios[workload] = ours / max(peers)

    rows = [["Workload", *names], ["---"] + ["--:"] * len(names)]
    for workload, rates in group.items():
        rows.append([workload, *(figure(rates[name]) if name in rates else "" for name in names)])
    if ratios:
        has_peer = not all(name.startswith("attn-kit") for name in names)
        title = "Over the best peer" if has_peer else "Ratio"
        column = [title, "--:", *(f"{ratio:.2f}" for ratio in ratios.values())]
        rows = [[*row, cell] for row, cell in zip(rows, column, strict=True)]
        mean = statistics.geometric_mean(ratios.values())
        rows.append(["**Geometric mean**", *[""] * len(names), f"**{mean:.2f}**"])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def plot(forward: Rates, path: Path) -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "attn-kit"})
    drawing, panels = pyplot.subplots(1, 3, figsize=(12, 3.4), sharey=True, layout="constrained")
    for panel, size in zip(panels, ["D64", "D128", "D256"], strict=True):
        shapes = {name: rates for name, rates in forward.items() if name.startswith(f"{size} ")}
        for index, candidate in enumerate(next(iter(shapes.values()))):
            places = [place + 0.27 * (index - 1) for place in range(len(shapes))]
            panel.bar(
                places, [rates[candidate] for rates in shapes.values()], 0.27, label=candidate
            )
        panel.set_xticks(range(len(shapes)), ["\n".join(name.split()[1:]) for name in shapes])
        panel.set_title(f"Head size {size[1:]}")
    panels[0].set_ylabel("TFLOP/s, bf16 forward, H100")
    panels[0].legend(frameon=False, loc="upper left")
    drawing.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rates", type=Path, nargs="?", default=ROOT / "benches/results/h100.json")
    groups: dict[str, Rates] = json.loads(parser.parse_args().rates.read_text())

    page = ROOT / "docs/performance.md"
    marked = r"(<!-- table: (\w+) -->\n)(?:\|.*\n)*"
    page.write_text(re.sub(marked, lambda at: at[1] + table(groups[at[2]]), page.read_text()))
    plot(groups["forward"], ROOT / "docs/h100-forward.svg")


if __name__ == "__main__":
    main()
