"""The `evaluate` and `report` commands, and their tables."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from nnunet_dpu.cli.printing import table


def evaluate(options: Namespace) -> None:
    """Score predictions against reference labels."""
    from nnunet_dpu.evaluation import folders

    summary = folders.evaluate(
        options.reference,
        options.predictions,
        options.output,
        dataset_json=options.dataset_json,
        tolerance=options.nsd_tolerance,
    )
    print_summary(summary)


def report(options: Namespace) -> int:
    """Compare models on the same scans, on one page."""
    from nnunet_dpu.workflows.report import report_on

    models: list[Path] = [options.baseline, *options.others]
    facts = report_on(
        models, options.input, options.labels, options.output, names=options.names, tolerance=options.tolerance
    )
    print_comparison(facts, options.output)
    return 3 if options.check and not facts["passed"] else 0


def print_summary(scores: dict[str, Any]) -> None:
    """The summary of an evaluation."""
    rows = [["", "Dice", "95% interval", "IoU", "HD95", "Surface Dice", "Misses"]]
    for name, each in [*scores["structures"].items(), ("Mean", scores["mean"])]:
        dice, iou, nsd = (_number(each[metric]["mean"], 100) for metric in ("dice", "iou", "nsd"))
        interval = " to ".join(_number(bound, 100) for bound in each["dice"]["ci95"] or ())
        rows.append([name, dice, interval, iou, _number(each["hd95"]["mean"]), nsd, str(each["misses"])])
    table(rows)
    print(f"{_counted(scores)}. HD95 is {scores['conventions']['hd95']}.")


def print_comparison(facts: dict[str, Any], page: Path) -> None:
    """Models side by side."""
    measure = "Dice" if facts["measure"] == "dice" else f"Agreement with {facts['models'][0]['name']}"
    rows = [["", measure, "Seconds a scan", "File, MB", "Parameters", f"Within {facts['tolerance']:g}?"]]
    for each in facts["models"]:
        dice, size = _number(each["scores"]["mean"]["dice"]["mean"], 100), _number(each["file_bytes"], 1e-6)
        rows.append(
            [
                each["name"],
                dice,
                f"{each['seconds_per_scan']:.3f}",
                size,
                f"{each['parameters']:,}",
                each.get("verdict", ""),
            ]
        )
    print()
    table(rows)
    print(
        *(f"{each['name']}: {each['verdict']}. {each['reason']}" for each in facts["models"][1:]),
        f"{_counted(facts['models'][0]['scores'])}, on {facts['hardware']}.",
        *facts["notes"],
        f"Report: {page}",
        sep="\n",
    )


def _counted(scores: dict[str, Any]) -> str:
    cases, scans = scores["cases"], scores["scans"]
    return f"{cases} case{'s' * (cases != 1)}" + f" from {scans} scan{'s' * (scans != 1)}" * (scans != cases)


def _number(value: float | None, scale: float = 1) -> str:
    return "-" if value is None else f"{value * scale:.2f}"
