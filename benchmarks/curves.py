"""Draw docs/training.png, and print its table, from what `training.py` recorded."""

import re
import statistics
from collections import defaultdict

from matplotlib.figure import Figure
from measuring import RESULTS

from nnunet_dpu.files import read_json

STUDENTS = {
    "alone": ("Fast, no teacher", "#555555", "o"),
    "stock": ("Fast, stock teacher", "#0072b2", "s"),
    "wide": ("Fast, wide DPU teacher", "#009e73", "D"),
    "half": ("Half-width U-Net, stock teacher", "#d55e00", "^"),
    "quarter": ("Quarter-width U-Net, stock teacher", "#e69f00", "v"),
}


def main() -> None:
    results = read_json(RESULTS / "training.json")
    scores: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name, result in sorted(results.items()):
        if match := re.fullmatch(r"(\w+)_(\d+)m_\d", name):
            scores[match[1]][int(match[2])].append(result["validation"])
    budgets = sorted({minutes for student in scores.values() for minutes in student})

    figure = Figure(figsize=(7.5, 4), layout="constrained")
    panel = figure.subplots()
    print("| Student |", *(f"{minutes} min |" for minutes in budgets), "\n|---|" + "---|" * len(budgets))
    for place, (name, (title, colour, marker)) in enumerate(STUDENTS.items()):
        runs, shift = dict(sorted(scores[name].items())), 1.03 ** (place % 3 - 1)  # Keeps the seeds apart.
        means = [statistics.mean(seeds) for seeds in runs.values()]
        panel.plot([shift * minutes for minutes in runs], means, color=colour, marker=marker, label=title)
        for minutes, seeds in runs.items():
            panel.vlines(shift * minutes, min(seeds), max(seeds), color=colour)
        print(f"| {title} |", *(f"{_cell(runs.get(minutes, []))} |" for minutes in budgets))
    for name, style in {"stock": "--", "wide": ":"}.items():
        level = results[f"{name}_teacher"]["validation"]
        panel.axhline(level, color=STUDENTS[name][1], linestyle=style, linewidth=1, label=f"The {name} teacher itself")
    panel.set(xscale="log", xlabel="Minutes on one core, the teacher's passes included", ylabel="ACDC validation Dice")
    panel.set_xticks(budgets, map(str, budgets))
    panel.minorticks_off()
    figure.legend(loc="outside right center", frameon=False, fontsize=8)
    figure.savefig(RESULTS.parents[1] / "docs/training.png", dpi=110)


def _cell(seeds: list[float]) -> str:
    spread = f" ± {statistics.stdev(seeds):.2f}" if len(seeds) > 1 else ""
    return f"{statistics.mean(seeds):.2f}{spread}" if seeds else ""


if __name__ == "__main__":
    main()
