"""Means over cases, with confidence intervals from a bootstrap over scans."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from nnunet_dpu.evaluation.metrics import Score

Scores = Mapping[str, Mapping[str, Score]]
"""By case, then by structure. A structure that is absent from both label maps has no entry."""

METRICS = ("dice", "iou", "hd95", "nsd", "volume_error")
RESAMPLES = 2000


def scan_numbers(cases: Iterable[str]) -> np.ndarray:
    """Each case's scan, counted from 0. The frames `name[0]`, `name[1]` and so on are of one scan."""
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(re.sub(r"\[\d+]$", "", case), len(numbers)) for case in cases], int)


def table(scores: Scores, names: Sequence[str], metric: str) -> np.ndarray:
    """One metric as (case, structure), NaN where a structure is absent."""
    rows = [[getattr(case[name], metric) if name in case else np.nan for name in names] for case in scores.values()]
    return np.array(rows, float).reshape(len(scores), len(names))


def means(values: np.ndarray, counts: np.ndarray | None = None) -> np.ndarray:
    """Each structure's mean over cases and, last, the mean of those, which is how nnU-Net averages.

    Args:
        values: From `table`.
        counts: (..., case): how often each case counts. By default, once.
    """
    counts = np.ones(len(values)) if counts is None else counts
    with np.errstate(invalid="ignore", divide="ignore"):
        each = (counts @ np.nan_to_num(values)) / (counts @ ~np.isnan(values))
        overall = np.nansum(each, -1, keepdims=True) / (~np.isnan(each)).sum(-1, keepdims=True)
    return np.concatenate([each, overall], -1)


def estimates(
    values: np.ndarray, baseline: np.ndarray | None = None, *, scans: np.ndarray | None = None
) -> list[dict[str, Any]]:
    """`means`, less those of `baseline` on the same cases, each with its 95% interval. None where undefined.

    Args:
        values: From `table`.
        baseline: Likewise.
        scans: From `scan_numbers`. The frames of a scan are alike, so they are drawn together. By default, each case
            is a scan.
    """

    def statistic(counts: np.ndarray | None) -> np.ndarray:
        return means(values, counts) - (0 if baseline is None else means(baseline, counts))

    scans = np.arange(len(values)) if scans is None else scans
    rng, count = np.random.default_rng(0), int(scans.max()) + 1
    picks = (rng.multinomial(count, np.full(count, 1 / count), RESAMPLES // 20) for _ in range(20))
    draws = np.concatenate([statistic(counts[:, scans].astype(float)) for counts in picks])
    results = []
    for mean, column in zip(statistic(None), draws.T):
        known = not np.isnan(mean)
        interval = np.nanpercentile(column, [2.5, 97.5]).tolist() if known and count > 1 else None
        results.append({"mean": float(mean) if known else None, "ci95": interval})
    return results


def paired_gain(
    runs: Sequence[Mapping[str, Any]], baselines: Sequence[Mapping[str, Any]], patient: Callable[[str], str] = str
) -> dict[str, Any]:
    """The mean Dice that some runs gain over others, with its 95% interval over patients.

    Each case is first averaged over the runs, so the interval leaves out the spread between seeds.

    Args:
        runs: The `validation` or the `test` part of each `Trial`'s result.
        baselines: Likewise, on the same cases.
        patient: From a case's name. A patient's cases are drawn together.
    """
    cases = list(runs[0]["case_dice"])
    sides = []
    for side in (runs, baselines):
        dice = np.array([[run["case_dice"][case] for case in cases] for run in side], float)
        sides.append(np.ma.masked_invalid(dice).mean(0).filled(np.nan))
    return estimates(sides[0], sides[1], scans=scan_numbers(map(patient, cases)))[-1]


def summarise(scores: Scores, names: Sequence[str]) -> dict[str, Any]:
    """Every metric for each structure and for their mean, with the counts of cases and misses."""
    columns: list[dict[str, Any]] = [{} for _ in range(len(names) + 1)]
    scans = scan_numbers(scores)
    for metric in METRICS:
        for column, estimate in zip(columns, estimates(table(scores, names, metric), scans=scans)):
            column[metric] = estimate
    missed = table(scores, names, "miss")
    for column, flags in zip(columns, [*missed.T, missed]):
        column |= {"scored": int((~np.isnan(flags)).sum()), "misses": int(np.nansum(flags))}
    return {
        "cases": len(scores),
        "scans": len(set(scans)),
        "mean": columns[-1],
        "structures": dict(zip(names, columns)),
    }
