"""Measuring and reviewing each case of a run, as its mask is written or found."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunet_dpu.cohort.records import Record, Records
from nnunet_dpu.cohort.tables import PAGE, REVIEW, VOLUMES, write_review, write_volumes
from nnunet_dpu.runtime.batch import mask_path
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.runtime.outputs import existing
from nnunet_dpu.runtime.segmenter import Result, Segmenter
from nnunet_dpu.runtime.stopwatch import Stopwatch
from nnunet_dpu.runtime.volumes import measure_volumes
from nnunet_dpu.scans.scan import Scan

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ledger:
    """The tables of one output folder. The masks of the cases in `kept` are read and never written."""

    records: Records
    segmenter: Segmenter
    kept: Collection[str]
    volumes: bool
    review: bool

    def knows(self, case: Case) -> bool:
        """Whether the case has a record that is of its present mask, and says all that is wanted."""
        record = self.records.get(case.name)
        if record is None or (self.review and record.score is None):
            return False
        return record.stamps == self.records.stamps(self._files(case))

    def enter(
        self, case: Case, scan: Scan, segment: Callable[..., Result], save: Callable[[Result], None], watch: Stopwatch
    ) -> None:
        """Do what one case needs, and record it. `segment` takes a `follower`."""
        stored, stamps, reviewer = None, None, None
        if case.name in self.kept:
            with watch("read"):
                stamps, stored = self.records.stamps(self._files(case)), self._read(case, scan)
            with watch("volumes"):  # This also refuses a label that the model lacks, before the network runs.
                volumes = measure_volumes(stored, scan.grid, self.segmenter.spec)
        if self.review:
            from nnunet_dpu.cohort.review import Reviewer

            reviewer = Reviewer(self.segmenter.spec, scan.grid, stored)
        if stored is None or reviewer:
            result = segment(follower=reviewer)
        if stored is None:
            save(result)
            with watch("volumes"):
                volumes = measure_volumes(result.mask, scan.grid, self.segmenter.spec)
        record = Record(case.name, stamps or self.records.stamps(self._files(case)), volumes)
        if reviewer:
            score, flags, frame, section = reviewer.conclude(result.findings)
            record = record._replace(score=score, flags=flags, frame=frame, section=section.pack())
        self.records.add(record)

    def enter_failure(self, case: Case, error: str) -> None:
        """So that the case heads the review, and an older mask of it has no volumes."""
        self.records.add(Record(case.name, {}, score=1, flags=[error.removeprefix(f"{case.name}: ")]))

    def publish(self, cases: Sequence[Case]) -> list[Path]:
        """Write the tables, of every mask in the folder that has a record. `cases` are those of the whole input."""
        folder, by_name = self.records.folder, {case.name: case for case in cases}
        changed: set[str] = set()

        def current() -> Iterator[Record]:
            changed.clear()
            return filter(counts, self.records)

        def counts(record: Record) -> bool:
            if not record.stamps:
                return record.case in by_name
            stamps = self.records.stamps([folder / name for name in record.stamps])
            if stamps and stamps != record.stamps:
                changed.add(record.case)
            return stamps == record.stamps

        def write() -> None:
            if self.volumes:
                write_volumes(folder, current())
            if self.review:
                write_review(folder, current(), by_name, self.segmenter)

        self.records.publish(write)
        if changed:
            logger.warning(
                "Left out of the tables: %d masks that have changed, such as that of %s. "
                "Predict their scans with --skip-finished to measure them as they are.",
                len(changed),
                min(changed),
            )
        names = [VOLUMES] * self.volumes + [REVIEW, PAGE] * self.review
        return [folder / name for name in names]

    def _files(self, case: Case) -> list[Path]:
        return existing(mask_path(case, self.records.folder))

    def _read(self, case: Case, scan: Scan) -> np.ndarray:
        from nnunet_dpu.evaluation.labels import read_mask
        from nnunet_dpu.evaluation.structures import Structures

        structures = Structures.from_labels(self.segmenter.spec.labels)
        return np.concatenate([read_mask(file, scan.grid, structures) for file in self._files(case)])


def open_ledger(
    folder: Path, segmenter: Segmenter, kept: Collection[str], *, volumes: bool, review: bool
) -> Ledger | None:
    """None if no table is wanted. One that an earlier run wrote is wanted, since it would go stale."""
    records = Records(folder)
    wanted = {VOLUMES: volumes, REVIEW: review}
    for name in wanted:
        if not wanted[name] and records.exist() and (folder / name).exists():
            logger.info("Keeping %s up to date. Delete it if it is no longer wanted.", folder / name)
            wanted[name] = True
    return Ledger(records, segmenter, kept, *wanted.values()) if any(wanted.values()) else None
