"""The terms of the loss, epoch by epoch, as log lines and as a plot."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from nnunet_dpu.files import atomic

Terms = Mapping[str, float]
LISTED_CLASSES = 16


def mean_terms(steps: Sequence[Mapping[str, Tensor]]) -> dict[str, float]:
    """Each term's mean over the steps that computed it. This waits for the device."""
    names = dict.fromkeys(name for step in steps for name in step)
    return {name: torch.stack([step[name] for step in steps if name in step]).mean().item() for name in names}


def progress_line(title: str, terms: Terms, dice: Sequence[float], progress: float, seconds_left: float) -> str:
    """A summary for the log. Many classes are summed up by their mean and their lowest."""
    parts = [", ".join(f"{name} {value:.4f}" for name, value in terms.items())]
    if len(dice) > LISTED_CLASSES and not np.isnan(dice).all():
        parts.append(f"pseudo Dice {np.nanmean(dice):.3f} on average, lowest {np.nanmin(dice):.3f}")
    elif len(dice):
        parts.append(f"pseudo Dice [{', '.join(f'{value:.3f}' for value in dice)}]")
    return f"{title}: {' | '.join(parts)} | {progress:.0%} done, {timedelta(seconds=round(seconds_left))} remaining"


def plot_terms(history: Sequence[Terms], path: Path) -> None:
    """One panel a term."""
    names = list(dict.fromkeys(name for epoch in history for name in epoch))
    figure = Figure(figsize=(4 * len(names), 3.2), layout="constrained")
    for panel, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names):
        panel.plot([epoch.get(name, np.nan) for epoch in history], marker=".")
        panel.set(title=name, xlabel="epoch")
    with atomic(path) as partial:
        figure.savefig(partial, dpi=100)
