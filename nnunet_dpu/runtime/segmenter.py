"""The Python API, and the one pipeline behind it and the command line."""

import contextlib
import logging
import math
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from nnunet_dpu.errors import DPUError
from nnunet_dpu.runtime.cases import only_case
from nnunet_dpu.runtime.channels import as_model_takes, read_channels
from nnunet_dpu.runtime.engine import Engine, graph_for, metadata, usable_cores
from nnunet_dpu.runtime.findings import (
    Finding,
    gap_findings,
    geometry,
    geometry_findings,
    intensity_findings,
    mask_findings,
)
from nnunet_dpu.runtime.inference import Observer, infer
from nnunet_dpu.runtime.islands import remove_islands
from nnunet_dpu.runtime.outputs import save_mask, written_as
from nnunet_dpu.runtime.preparation import Prepared, prepare
from nnunet_dpu.runtime.spec import METADATA_KEY, ModelSpec, read_model
from nnunet_dpu.runtime.stopwatch import Stopwatch
from nnunet_dpu.scans.grid import check_size
from nnunet_dpu.scans.scan import Scan, scan_from_array

if TYPE_CHECKING:
    import SimpleITK

LARGE_SCAN, LARGE_PATCH, LARGE_WINDOW = 2**24, 2**19, 2**22
"""Voxels from which scans take turns at the network, each with all threads, so that memory does not grow with the
cores. Meanwhile one more is read or finished."""
logger = logging.getLogger(__name__)


class Result(NamedTuple):
    """A mask (frame, z, y, x), probabilities (frame, head, z, y, x) if wanted, and how the case is unlike training."""

    mask: np.ndarray
    probabilities: np.ndarray | None
    findings: list[Finding]


class Follower(Protocol):
    """Follows a case through the pipeline, frame by frame, as `--review` does."""

    @property
    def observer(self) -> Observer:
        """For the next frame's logits."""

    def note_pieces(self, mask: np.ndarray) -> None:
        """See a frame's mask before its islands are removed."""

    def look_again(self, mask: np.ndarray, prepared: Prepared | None, infer: Callable[..., None]) -> None:
        """See it finished. `infer(prepared, mask=...)` runs the network on anything else, without mirroring."""


class Segmenter:
    """An exported model, loaded once. Safe to call from several threads.

    Args:
        model: A file from `nnunet-dpu export` or `nnunet-dpu distill`.
        device: `cpu`, `cuda` or `cuda:N`.
        threads: CPU threads; by default all that the process may use.
        mirror: Average over mirrored inputs, as nnU-Net does by default. 4 times slower in 2D, 8 times in 3D.
        sliding_window: Use nnU-Net's windows even for a student, which needs none.
        postprocess: Remove islands, if the model file asks for that.

    Example:
        >>> segmenter = Segmenter("model.onnx")
        >>> mask = segmenter.segment_file("scan.nii.gz", "mask.nii.gz")
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "cpu",
        threads: int | None = None,
        mirror: bool = False,
        sliding_window: bool = False,
        postprocess: bool = True,
    ) -> None:
        if threads is not None and threads < 1:
            raise DPUError(f"threads is {threads}. Expected 1 or more.")
        content = read_model(Path(model))
        self.threads = threads or usable_cores()
        entries = metadata(content)
        self.spec = ModelSpec.from_json(entries[METADATA_KEY], model)
        graph = graph_for(device, content, entries)
        self._single = Engine(graph, device=device, threads=1)
        self._parallel = self._single
        if device != "cpu":
            self._single.session  # noqa: B018 (a GPU that cannot start should fail now, and not in every case)
        elif self.threads > 1:
            self._parallel = Engine(graph, device=device, threads=self.threads)
        self._mirror, self._sliding_window = mirror, sliding_window
        self._keep_largest = self.spec.keep_largest if postprocess else []
        self._two_large, self._one_large = threading.Semaphore(2), threading.Lock()

    def segment_file(
        self,
        path: str | os.PathLike[str],
        output: str | os.PathLike[str] | None = None,
        *,
        series: int | str | None = None,
    ) -> np.ndarray:
        """Segment a file or a folder with one DICOM series; for several channels, name the `_0000` file.

        Args:
            path: The scan.
            output: The mask's file. It ends as the scan's format does, or in `.nii.gz`, `.seg.nrrd` or `.seg.dcm`.
            series: The number or description of the one to take, of several DICOM series.

        Returns:
            The mask, shaped as SimpleITK would read it: (y, x), (z, y, x) or (frame, z, y, x).
        """
        case = only_case(Path(path), len(self.spec.channels), series)
        with case.named_errors():
            scans = case.open(self.spec)
            if output is not None:
                case = written_as(case, Path(output))
            mask = self.segment_scans(scans, name=case.name).mask
            if output is not None:
                save_mask(case, scans[0], mask, self.spec, Path(output))
        return scans[0].natural(mask)

    def write_itk_snap_labels(self, output: str | os.PathLike[str]) -> None:
        """Write the file from which ITK-SNAP takes the names and colours of this model's labels."""
        from nnunet_dpu.runtime.legend import save_itk_snap_labels

        save_itk_snap_labels(self.spec, Path(output))

    def segment_image(self, *channels: SimpleITK.Image) -> SimpleITK.Image:
        """Segment a SimpleITK image, or one a channel. The mask has the first image's geometry."""
        from nnunet_dpu.scans import itk

        return itk.mask_image(self.segment_scans([itk.scan_from_image(image) for image in channels]).mask, channels[0])

    def segment_array(self, array: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
        """Segment (z, y, x) or (y, x) voxels, with a leading channel axis if the model has several.

        Args:
            array: Lying as the training scans did, as `SimpleITK.GetArrayFromImage` returns them.
            spacing: Millimetres along each axis of `array`, which is the reverse of SimpleITK's `GetSpacing`.
        """
        scan = scan_from_array(np.asarray(array), spacing)
        return scan.natural(self.segment_scans([scan]).mask)

    def segment_scans(
        self,
        scans: Sequence[Scan],
        *,
        name: str = "The scan",
        probabilities: bool = False,
        alone: bool = True,
        watch: Stopwatch | None = None,
        follower: Follower | None = None,
    ) -> Result:
        """The pipeline, for the files of one case. Unless `alone`, other threads are taken to keep the cores busy."""
        scans = as_model_takes(scans, self.spec)
        spec, grid, watch = self.spec, scans[0].grid, watch or Stopwatch()
        findings = geometry_findings(grid, spec)
        large = math.prod(grid.shape) * scans[0].frames > LARGE_SCAN or math.prod(spec.patch) > LARGE_PATCH
        large |= bool(np.nanprod(geometry(grid, spec)[1, -len(spec.patch) :] / spec.spacing) > LARGE_WINDOW)
        engine, threads = (self._parallel, self.threads) if alone or large else (self._single, 1)
        with self._two_large if large else contextlib.nullcontext():
            with watch("read"):
                frames = list(read_channels(scans, spec))
            findings += intensity_findings(frames[0], spec) + gap_findings(frames[0])
            mask = np.zeros((len(frames), *grid.shape), np.uint8 if max(spec.head_labels) < 255 else np.uint16)
            chances = None
            if probabilities:
                shape = (len(frames), len(spec.head_labels), *grid.shape)
                check_size(shape, "Its probabilities would have", "Predict it without them.")
                chances = np.zeros(shape, np.float32)
                chances[:, 0] = not spec.regions
            run = partial(infer, spec=spec, network=engine, sliding_window=self._sliding_window, threads=threads)
            turn = self._one_large if large else contextlib.nullcontext()
            for index in range(len(frames)):
                with watch("prepare"):
                    prepared = prepare(frames.pop(0), grid, spec, name, threads)
                if prepared is not None:
                    with turn, watch("restore"):
                        run(
                            prepared,
                            mask=mask[index],
                            probabilities=None if chances is None else chances[index],
                            mirror=self._mirror,
                            watch=watch,
                            observer=follower.observer if follower else None,
                        )
                    with watch("restore"):
                        if follower:
                            follower.note_pieces(mask[index])
                        remove_islands(mask[index], self._keep_largest)
                if follower:
                    with turn, watch("review"):
                        follower.look_again(mask[index], prepared, run)
        findings += mask_findings(mask, grid, spec)
        for finding in findings:
            logger.warning("%s: %s", name, finding.message, extra={"finding": finding})
        return Result(mask, chances, findings)
