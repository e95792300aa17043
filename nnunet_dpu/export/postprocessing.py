"""Reading the postprocessing that `nnUNetv2_find_best_configuration` left in a model folder."""

import io
import pickle
from typing import Any

import numpy as np

from nnunet_dpu.errors import DPUError
from nnunet_dpu.trained.location import Entry, Location

KEEP_LARGEST = "remove_all_but_largest_component_from_segmentation"


def own_postprocessing(location: Location) -> list[list[int]] | None:
    """A model's `keep_largest` steps; None if nnU-Net determined none for it.

    The result for the wanted folds comes first, then the model folder's own, then that of the most folds.
    """
    results = sorted(entry.name for entry in location.folder.iterdir() if entry.name.startswith("crossval_results_"))
    wanted = f"crossval_results_folds_{'_'.join(location.checkpoints)}"
    others = (location.folder / name for name in sorted(results, key=len, reverse=True))
    for folder in (location.folder / wanted, location.folder, *others):
        for name in ("postprocessing.json", "postprocessing.pkl"):
            if (folder / name).exists():
                return _steps(folder, name)
    return None


def _steps(folder: Entry, name: str) -> list[list[int]]:
    remedy = "To export without it, move postprocessing.json and postprocessing.pkl away."
    try:
        if name.endswith(".json"):
            content = Location(folder, {}).read_json(name) or {}
            functions, options = content["postprocessing_fns"], content["postprocessing_kwargs"]
        else:
            functions, options = _InertUnpickler(io.BytesIO((folder / name).read_bytes())).load()
        steps = [_labels(each["labels_or_regions"]) for each in options]
        plain = all(f == KEEP_LARGEST and not each.get("background_label") for f, each in zip(functions, options))
    except Exception as error:  # What damage raises depends on the byte that it hit.
        raise DPUError(f"{folder / name} cannot be used: {str(error).rstrip('.')}. {remedy}") from error
    if not plain:
        raise DPUError(f"The runtime cannot reproduce {folder / name}. It supports: {KEEP_LARGEST}. {remedy}")
    return steps


def _labels(value: Any) -> list[int]:
    """A label, a region, or a list of either."""
    if isinstance(value, list | tuple):
        return sorted({label for part in value for label in _labels(part)})
    return [int(np.uint16(int(value)))]


class _Ignored:
    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


class _InertUnpickler(pickle.Unpickler):
    """Imports nothing. The three names that nnU-Net's file holds get stand-ins, and any other is refused."""

    def find_class(self, module: str, name: str) -> Any:
        if name == KEEP_LARGEST:
            return name
        if name == "dtype":
            return _Ignored
        if name == "scalar":  # A label, as a numpy integer.
            return lambda _, raw: int.from_bytes(raw, "little")
        raise pickle.UnpicklingError(f"it would run {module}.{name}")
