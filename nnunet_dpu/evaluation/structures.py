"""The classes or regions that are scored."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nnunet_dpu.errors import DPUError
from nnunet_dpu.files import read_json


@dataclass(frozen=True)
class Structures:
    """The label values that make up each named structure, and the ignore label."""

    members: Mapping[str, tuple[int, ...]]
    ignore: int | None = None

    def called(self, name: str) -> str | None:
        """The structure, or `ignore`, that a segment or file is named after: `Left kidney` is `left_kidney`."""
        return name if name in self.members else self._by_plain_name.get(_plain(name))

    @cached_property
    def _by_plain_name(self) -> dict[str, str]:
        return {_plain(name): name for name in [*self.members, *["ignore"] * (self.ignore is not None)]}

    @classmethod
    def from_labels(cls, labels: Mapping[str, Any]) -> Structures:
        """From the `labels` of nnU-Net's dataset.json."""
        values = {name: tuple(map(int, v if isinstance(v, list | tuple) else [v])) for name, v in labels.items()}
        ignore = values.pop("ignore", [None])[0]
        return cls({name: members for name, members in values.items() if any(members)}, ignore)

    @classmethod
    def from_file(cls, dataset_json: Path) -> Structures:
        """From a dataset.json."""
        content = read_json(dataset_json)
        try:
            labels = content["labels"]
            if all(key.isdigit() for key in labels):  # nnU-Net v1 and the Decathlon list them the other way round.
                labels = {name: int(value) for value, name in labels.items()}
            return cls.from_labels(labels)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise DPUError(f'{dataset_json} needs "labels" such as {{"background": 0, "liver": 1}}.') from error


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()
