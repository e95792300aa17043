"""The terms of the loss, epoch by epoch, as log lines and as a plot."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from nnunet_dpu.files import atomic

Terms = Mapping[str, float]


def mean_terms(steps: Sequence[Terms]) -> dict[str, float]:
    """Each term's mean over the steps that computed it."""
    names = dict.fromkeys(name for step in steps for name in step)
    return {name: float(np.mean([step[name] for step in steps if name in step])) for name in names}


def epoch_line(epoch: int, terms: Terms, dice: Sequence[float], progress: float, seconds_left: float) -> str:
    """One epoch's summary for the log."""
    losses = ", ".join(f"{name} {value:.4f}" for name, value in terms.items())
    scores = ", ".join(f"{value:.3f}" for value in dice)
    left = timedelta(seconds=round(seconds_left))
    return f"Epoch {epoch}: {losses} | pseudo Dice [{scores}] | {progress:.0%} done, {left} remaining"


def plot_terms(history: Sequence[Terms], path: Path) -> None:
    """One panel a term."""
    names = list(mean_terms(history))
    figure = Figure(figsize=(4 * len(names), 3.2), layout="constrained")
    for panel, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names):
        panel.plot([epoch.get(name, np.nan) for epoch in history], marker=".")
        panel.set(title=name, xlabel="epoch")
    with atomic(path) as partial:
        figure.savefig(partial, dpi=100)
