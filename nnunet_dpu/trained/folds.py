"""A model of which one fold at a time is in memory."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch import nn

from nnunet_dpu.trained.location import Location
from nnunet_dpu.trained.model import TrainedModel


class _Folds(Mapping[str, nn.Module]):
    """Reads a fold when it is asked for, and forgets the one before."""

    def __init__(self, location: Location, loaded: Mapping[str, nn.Module]) -> None:
        self._location, self._loaded = location, loaded

    def __getitem__(self, fold: str) -> nn.Module:
        if fold not in self._loaded:
            self._loaded = {}
            self._loaded = TrainedModel.load(self._location.only([fold])).networks
        return self._loaded[fold]

    def __iter__(self) -> Iterator[str]:
        return iter(self._location.checkpoints)

    def __len__(self) -> int:
        return len(self._location.checkpoints)


def open_teacher(location: Location, *, leaked: bool = False) -> TrainedModel:
    """Like `TrainedModel.load`, in the memory of one fold."""
    first = TrainedModel.load(location.only([next(iter(location.checkpoints))]))
    return replace(first, networks=_Folds(location, first.networks)).marked(leaked)
