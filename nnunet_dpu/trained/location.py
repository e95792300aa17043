"""Where a trained model's files are, whichever of its paths the user names."""

import io
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nnunet_dpu.errors import DPUError
from nnunet_dpu.trained.checkpoint import load_checkpoint

type Entry = Path | zipfile.Path
FINAL = "checkpoint_final.pth"


@dataclass(frozen=True)
class Location:
    """A model folder, on disk or in a zip, and the checkpoint of each fold that is wanted."""

    folder: Entry
    checkpoints: dict[str, Entry]

    def only(self, folds: list[str]) -> Location:
        """The same model with fewer folds."""
        if missing := [fold for fold in folds if fold not in self.checkpoints]:
            raise DPUError(f"{self.folder} has no finished fold {missing[0]}. It has: {', '.join(self.checkpoints)}.")
        return replace(self, checkpoints={fold: self.checkpoints[fold] for fold in folds})

    def usual_folds(self) -> Location:
        """The folds that nnU-Net would ensemble: the numbered ones, or else `all`."""
        return self.only([fold for fold in self.checkpoints if fold != "all"] or ["all"])

    def read_json(self, name: str) -> dict[str, Any] | None:
        """A JSON file of the model folder, or None if it has none of that name."""
        entry = self.folder / name
        if not entry.exists():
            return None
        text = _read(entry)
        try:
            content = json.loads(text)
        except ValueError as error:
            raise DPUError(f"{entry} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise DPUError(f"{entry} must hold a JSON object.")
        return content

    def load(self, fold: str) -> dict[str, Any]:
        """One fold's checkpoint."""
        entry = self.checkpoints[fold]
        return load_checkpoint(entry if isinstance(entry, Path) else io.BytesIO(_read(entry)), entry)


def locate(path: Path) -> Location:
    """Accept a model folder, a fold folder, a checkpoint file, or a zip from `nnUNetv2_export_model_to_zip`."""
    path = path.expanduser().absolute()
    if not path.exists():
        raise DPUError(f"{path} does not exist. Expected an nnU-Net model folder, fold folder, checkpoint or zip.")
    if path.suffix == ".model" or (path.is_dir() and any([*path.glob("*.model"), *path.glob("fold_*/*.model")])):
        raise DPUError(f"{path} is an nnU-Net v1 model. Only v2 models are supported: retrain it with v2.")
    if path.suffix.lower() == ".zip" and path.is_file():
        return _in_zip(path)
    if (path / FINAL).exists():
        path = path / FINAL
    if path.is_file():
        if path.parent.name.startswith("fold_"):
            return Location(path.parent.parent, {path.parent.name.removeprefix("fold_"): path})
        return Location(path.parent, {str(load_checkpoint(path, path)["init_args"].get("fold", "all")): path})
    return _in_folder(path)


def _in_folder(folder: Entry) -> Location:
    folds = sorted(entry.name for entry in folder.iterdir() if entry.name.startswith("fold_"))
    checkpoints = {f.removeprefix("fold_"): folder / f / FINAL for f in folds if (folder / f / FINAL).exists()}
    if not checkpoints:
        raise DPUError(f"{folder} has no fold_*/{FINAL}. Name a finished model's folder, or a checkpoint file.")
    return Location(folder, checkpoints)


def _in_zip(path: Path) -> Location:
    with _unzipping(path):
        root = zipfile.Path(path)
        for member in root.root.infolist():  # No checksum covers the index, and damage there would hide a fold.
            root.root.open(member).close()
            if member.comment.startswith(b"PK\x01\x02"):
                raise zipfile.BadZipFile("an entry of its index runs into the next")
    finals = (name for name in root.root.namelist() if name.endswith(f"/{FINAL}"))
    folders = sorted({"/".join(name.split("/")[:-2]) for name in finals})
    if len(folders) != 1:
        found = "".join(f"\n  {folder}" for folder in folders)
        raise DPUError(f"{path} holds {len(folders)} nnU-Net v2 models, not one. Unpack it and name a folder.{found}")
    return _in_folder(root / f"{folders[0]}/" if folders[0] else root)


def _read(entry: Entry) -> bytes:
    with nullcontext() if isinstance(entry, Path) else _unzipping(entry):
        return entry.read_bytes()


@contextmanager
def _unzipping(entry: Entry) -> Iterator[None]:
    try:
        yield
    except MemoryError, PermissionError:
        raise
    except Exception as error:  # Each decompressor has its own.
        raise DPUError(f"{entry} is truncated, damaged or not a zip file ({error}). Copy the zip again.") from error
