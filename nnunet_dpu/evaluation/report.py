"""The report: one self-contained page, and the same facts as JSON."""

import math
from pathlib import Path
from typing import Any

from nnunet_dpu.evaluation.comparison import Comparison
from nnunet_dpu.evaluation.overlays import overlays
from nnunet_dpu.evaluation.pages.writing import data_uri, write_page
from nnunet_dpu.files import write_json


def write_report(comparison: Comparison, page: Path) -> None:
    """Write `page`, and a `.json` beside it."""
    facts = comparison.facts
    context = facts | {"chart": _chart(facts["models"]), "examples": _examples(comparison)}
    page.parent.mkdir(parents=True, exist_ok=True)
    write_json(page.with_suffix(".json"), facts)
    write_page(page, Path(__file__).with_name("report.html"), context)


def _examples(comparison: Comparison) -> list[dict[str, Any]]:
    """The last model's worst, median and best case."""
    dice = comparison.facts["models"][-1]["case_dice"]
    ranked = sorted((name for name in dice if dice[name] is not None), key=dice.get)
    cases = {case.name: case for case in comparison.cases}
    structures = comparison.structures
    examples: dict[str, dict[str, Any]] = {}
    for rank, place in [("Worst", 0), ("Median", len(ranked) // 2), ("Best", -1)] if ranked else []:
        name = ranked[place]
        case, _, frame = (name, "", "0") if name in cases else name[:-1].rpartition("[")
        index, pictures = overlays(cases[case], [files[case] for _, files in comparison.masks], int(frame), structures)
        scores = [None, *(model["case_dice"][name] for model in comparison.facts["models"])][-len(pictures) :]
        panels = [
            (title, score, data_uri(picture)) for (title, _), score, picture in zip(comparison.masks, scores, pictures)
        ]
        examples.setdefault(name, {"rank": rank, "case": name, "slice": index, "panels": panels})
    return list(examples.values())


def _chart(models: list[dict[str, Any]]) -> dict[str, Any]:
    """Dice against time on a log axis, as shares of the plot's width and height."""
    scored = [(model, model["scores"]["mean"]["dice"]) for model in models]
    spans = [
        (m, [100 * v for v in (d["mean"], *(d["ci95"] or [d["mean"]] * 2))]) for m, d in scored if d["mean"] is not None
    ]
    times = [math.log10(model["seconds_per_scan"]) for model in models]
    left, right = math.floor(min(times) - 0.1), math.ceil(max(times) + 0.1)
    values = [value for _, span in spans for value in span] or [0]
    step = next(step for step in (0.5, 1, 2, 5, 10, 25) if max(values) - min(values) <= 4 * step)
    bottom, top = math.ceil(min(values) / step) - 1, math.floor(max(values) / step) + 1

    def across(power: float) -> float:
        return (power - left) / (right - left)

    def up(dice: float) -> float:
        return (dice / step - bottom) / (top - bottom)

    return {
        "x_ticks": [(across(power), f"{10.0**power:g}") for power in range(left, right + 1)],
        "y_ticks": [
            (up(tick * step), f"{tick * step:g}") for tick in range(bottom, top + 1) if 0 <= tick * step <= 100
        ],
        "points": [(m["name"], across(math.log10(m["seconds_per_scan"])), *map(up, span)) for m, span in spans],
    }
