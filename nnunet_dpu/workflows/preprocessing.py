"""The preprocessed dataset in `distill`'s work folder. It is filled case by case, so it can be resumed."""

import logging
import os
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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
from nnunet_dpu.trained.model import Setup
from nnunet_dpu.workflows.pseudo_labels import Labeller

MAX_THREADS = 4
_PARTS = (".b2nd", "_seg.b2nd", ".pkl")
logger = logging.getLogger(__name__)


def _sizes(case: Case) -> list[int]:
    return [file.stat().st_size for file in case.files]


class Store:
    """A case is finished once its `.done` file, which lists what was stored for it, exists."""

    def __init__(self, root: Path, setup: Setup) -> None:
        self._setup, self._base = setup, root / setup.plans.dataset_name
        self._folder, self._marks = self._base / setup.configuration.data_identifier, self._base / "done"
        for folder in (self._folder, self._marks):
            folder.mkdir(parents=True, exist_ok=True)

    def stored(self, case: Case) -> list[str] | None:
        """The identifiers stored for a case: one a frame. None if it is not finished, or has changed."""
        mark = self._marks / f"{case.name}.done"
        content = read_json(mark) if mark.exists() else {}
        return content["names"] if content.get("sizes") == _sizes(case) else None

    def _finish(self, case: Case, names: list[str]) -> None:
        write_json(self._marks / f"{case.name}.done", {"names": names, "sizes": _sizes(case)})

    def add_labelled(self, cases: Sequence[Case], labels: dict[str, Path], dataset: Path) -> None:
        """Preprocess through nnU-Net what neither this store nor `nnUNet_preprocessed` has."""
        setup, existing = self._setup, self._already_preprocessed(dataset)

        def add(case: Case) -> None:
            self._clear(case.name)
            sources = [existing / f"{case.name}{part}" for part in _PARTS] if existing else []
            newest = max(file.stat().st_mtime for file in (*case.files, labels[case.name]))
            if sources and all(file.exists() and file.stat().st_mtime >= newest for file in sources):
                for source in sources:
                    shutil.copyfile(source, self._folder / source.name)
            else:
                with case.named_errors(), reading(case.files[0]):
                    for scan in case.open():
                        scan.load()  # nnU-Net's reader takes a truncated file for a whole one.
                    values = np.flatnonzero(np.bincount(read_labels(labels[case.name])[0].ravel())).tolist()
                    if unknown := set(values) - {*setup.labels.all_labels, setup.labels.ignore_label}:
                        raise DPUError(f"It holds the label {min(unknown)}, which dataset.json does not list.")
                    files = list(map(str, case.files)), str(labels[case.name])
                    DefaultPreprocessor(verbose=False).run_case_save(
                        str(self._folder / case.name), *files, setup.plans, setup.configuration, setup.dataset
                    )
            self._finish(case, [case.name])

        missing = [case for case in cases if self.stored(case) is None]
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
            with case.named_errors():
                self._add_frames(case, labeller, mirror)
            plain_seconds += (time.monotonic() - began) / (labeller.mirrorings if mirror else 1)
            mirrored_rest = plain_seconds / (index + 1) * labeller.mirrorings * (len(missing) - index - 1)
            mirror = time.monotonic() - start + mirrored_rest < seconds / 2

    def write_split(self, training: Sequence[Case], validation: Sequence[Case]) -> None:
        """Make the finished cases fold 0."""
        split = {
            part: [name for case in cases for name in self.stored(case) or []]
            for part, cases in {"train": training, "val": validation}.items()
        }
        if not all(split.values()):
            raise DPUError("No scan is left for training or for validation: all are blank, or the budget is too short.")
        write_json(self._base / "splits_final.json", [split])
        write_json(self._base / "dataset_fingerprint.json", {})

    def _add_frames(self, case: Case, labeller: Labeller, mirror: bool) -> None:
        manager, names = self._setup.labels, []
        wanted = manager.foreground_regions if manager.has_regions else manager.foreground_labels
        for frame, (image, labels) in enumerate(labeller.label(case, mirror=mirror)):
            names.append(f"{case.name}.frame{frame}")
            self._clear(names[-1])
            blocks, chunks = comp_blosc2_params(image.shape, self._setup.configuration.patch_size)
            properties = {"class_locations": DefaultPreprocessor._sample_foreground_locations(labels, wanted)}
            nnUNetDatasetBlosc2.save_case(image, labels, properties, str(self._folder / names[-1]), chunks, blocks)
        self._finish(case, names)

    def _clear(self, name: str) -> None:
        for part in _PARTS:
            (self._folder / f"{name}{part}").unlink(missing_ok=True)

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
