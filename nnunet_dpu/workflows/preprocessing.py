"""The preprocessed dataset in `distill`'s work folder. It is filled case by case, so it can be resumed."""

import filecmp
import hashlib
import logging
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from tqdm import tqdm

from nnunet_dpu.errors import DPUError
from nnunet_dpu.evaluation.folders import read_labels
from nnunet_dpu.files import read_json, write_json
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.runtime.engine import usable_cores
from nnunet_dpu.runtime.formats.scan import reading
from nnunet_dpu.trained.dataset import Split, case_digest
from nnunet_dpu.trained.model import Setup
from nnunet_dpu.workflows.pseudo_labels import Labeller

MAX_THREADS = 4
_PARTS = (".b2nd", "_seg.b2nd", ".pkl")
logger = logging.getLogger(__name__)


def _identifier(case: Case) -> str:
    """A case's name as one file name of bounded length, since nnU-Net keeps all cases in one folder."""
    if "/" not in case.name:
        return case.name
    return f"{case.name.rpartition('/')[2][:50]}-{hashlib.sha256(os.fsencode(case.name)).hexdigest()[:16]}"


def _is_current(folder: Path, case: Case, labels: Path) -> bool:
    """Whether nnU-Net preprocessed a case into `folder` from the files that it now has."""
    stored, used = [folder / f"{case.name}{part}" for part in _PARTS], folder.parent / "gt_segmentations" / labels.name
    # A copy can keep an old modification time, but not an old change time.
    newest = max(max(facts.st_mtime, facts.st_ctime) for facts in map(Path.stat, (*case.files, labels)))
    return (
        all(file.exists() and file.stat().st_mtime >= newest for file in stored)
        and used.exists()
        and filecmp.cmp(used, labels, shallow=False)
    )


class PreprocessedCases:
    """A case is finished once its `.done` file exists, which lists what was stored and a digest of its inputs."""

    def __init__(self, root: Path, setup: Setup) -> None:
        self._setup, self._base = setup, root / setup.plans.dataset_name
        self._folder, self._marks = self._base / setup.configuration.data_identifier, self._base / "done"
        for folder in (self._folder, self._marks):
            folder.mkdir(parents=True, exist_ok=True)

    def stored(self, case: Case, labels: Path | None = None) -> list[str] | None:
        """The identifiers stored for a case: one a frame. None unless it was finished from just these inputs."""
        mark = self._marks / f"{_identifier(case)}.done"
        content = read_json(mark) if mark.exists() else {}
        return content["names"] if content and content.get("inputs") == self._inputs(case, labels) else None

    def _inputs(self, case: Case, labels: Path | None) -> list[str]:
        return [case_digest(case, labels), repr(self._setup.describe())]

    def _begin(self, case: Case) -> None:
        (self._marks / f"{_identifier(case)}.done").unlink(missing_ok=True)

    def _finish(self, case: Case, labels: Path | None, names: list[str]) -> None:
        write_json(self._marks / f"{_identifier(case)}.done", {"names": names, "inputs": self._inputs(case, labels)})

    def add_labelled(self, cases: Sequence[Case], labels: Mapping[str, Path], dataset: Path) -> None:
        """Preprocess through nnU-Net what neither this folder nor `nnUNet_preprocessed` has."""
        setup, existing = self._setup, self._already_preprocessed(dataset)

        def add(case: Case) -> None:
            self._begin(case)
            name, label_file = _identifier(case), labels[case.name]
            if existing and _is_current(existing, case, label_file):
                for part in _PARTS:
                    shutil.copyfile(existing / f"{name}{part}", self._folder / f"{name}{part}")
            else:
                with case.named_errors(), reading(case.files[0]):
                    for scan in case.open():
                        scan.load()  # nnU-Net's reader takes a truncated file for a whole one.
                    values = np.flatnonzero(np.bincount(read_labels(label_file)[0].ravel())).tolist()
                    if unknown := set(values) - {*setup.labels.all_labels, setup.labels.ignore_label}:
                        raise DPUError(f"It holds the label {min(unknown)}, which dataset.json does not list.")
                    image, reference, properties = DefaultPreprocessor(verbose=False).run_case(
                        list(map(str, case.files)), str(label_file), setup.plans, setup.configuration, setup.dataset
                    )
                self._save(name, image, reference, properties)
            self._finish(case, label_file, [name])

        missing = [case for case in cases if self.stored(case, labels[case.name]) is None]
        with ThreadPoolExecutor(min(usable_cores(), MAX_THREADS)) as pool:
            list(
                tqdm(
                    pool.map(add, missing),
                    "Preprocessing",
                    len(missing),
                    unit="case",
                    disable=None if missing else True,
                )
            )

    def add_unlabelled(self, cases: Sequence[Case], labeller: Labeller, seconds: float) -> None:
        """Have the teacher label cases within `seconds`: mirrored while half of that allows, and at least two."""
        missing, start = [case for case in cases if self.stored(case) is None], time.monotonic()
        plain_seconds, mirror = 0.0, False
        for index, case in enumerate(
            tqdm(missing, "Teacher labelling", unit="case", disable=None if missing else True)
        ):
            began = time.monotonic()
            if began - start > seconds and index >= 2:
                logger.warning("The budget allows the teacher to label %d of %d scans.", index, len(missing))
                break
            self._add_frames(case, labeller, mirror)
            plain_seconds += (time.monotonic() - began) / (labeller.mirrorings if mirror else 1)
            mirrored_rest = plain_seconds / (index + 1) * labeller.mirrorings * (len(missing) - index - 1)
            mirror = time.monotonic() - start + mirrored_rest < seconds / 2

    def write_split(self, cases: Split) -> None:
        """Make the finished cases fold 0."""
        split = {
            side: [name for case in members for name in self.stored(case, cases.labels.get(case.name)) or []]
            for side, members in {"train": cases.training, "val": cases.validation}.items()
        }
        if not all(split.values()):
            raise DPUError("No scan is left for training or for validation: all are blank, or the budget is too short.")
        write_json(self._base / "splits_final.json", [split])
        write_json(self._base / "dataset_fingerprint.json", {})

    def _add_frames(self, case: Case, labeller: Labeller, mirror: bool) -> None:
        manager, names = self._setup.labels, []
        wanted = manager.foreground_regions if manager.has_regions else manager.foreground_labels
        self._begin(case)
        for frame, (image, labels) in enumerate(labeller.label(case, mirror=mirror)):
            names.append(f"{_identifier(case)}.frame{frame}")
            properties = {"class_locations": DefaultPreprocessor._sample_foreground_locations(labels, wanted)}
            self._save(names[-1], image, labels, properties)
        self._finish(case, None, names)

    def _save(self, name: str, image: np.ndarray, labels: np.ndarray, properties: dict[str, Any]) -> None:
        """As nnU-Net stores a case."""
        for part in _PARTS:
            (self._folder / f"{name}{part}").unlink(missing_ok=True)
        arrays = image.astype(np.float32, copy=False), labels.astype(np.int16, copy=False)
        patch = tuple(self._setup.configuration.patch_size)
        (blocks, chunks), (label_blocks, label_chunks) = (
            comp_blosc2_params(a.shape, patch, a.itemsize) for a in arrays
        )
        try:
            nnUNetDatasetBlosc2.save_case(
                *arrays, properties, str(self._folder / name), chunks, blocks, label_chunks, label_blocks
            )
        except (OSError, RuntimeError, ValueError) as error:  # blosc2 does not pass on the system's reason.
            free = shutil.disk_usage(self._folder).free / 1e6
            raise DPUError(
                f"Could not write to {self._folder}: the disk or your quota seems full ({free:,.0f} MB are free; "
                f"{error}). Make room and run the command again, or choose another disk with --work."
            ) from error

    def _already_preprocessed(self, dataset: Path) -> Path | None:
        """nnU-Net's own folder for this raw dataset, if it was made with the same plans."""
        raw, root = os.environ.get("nnUNet_raw"), os.environ.get("nnUNet_preprocessed")  # noqa: SIM112
        if not raw or not root or Path(raw, dataset.name).resolve() != dataset.resolve():
            return None
        setup, plans_file = self._setup, Path(root, dataset.name, f"{self._setup.plans.plans_name}.json")
        if (
            not plans_file.exists()
            or setup.configuration_name not in (plans := read_json(plans_file))["configurations"]
        ):
            return None
        theirs = Setup(PlansManager(plans), setup.configuration_name, setup.dataset)
        return (
            plans_file.with_name(theirs.configuration.data_identifier)
            if theirs.describe() == setup.describe()
            else None
        )
