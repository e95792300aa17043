"""Reading one case's labels: a label map, a 3D Slicer or DICOM segmentation, or a folder with a file a structure."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from nnunet_dpu.errors import DPUError
from nnunet_dpu.evaluation.pairing import label_name, listed
from nnunet_dpu.evaluation.segments import Piece, Segments, by_value, flattened, pieces_of
from nnunet_dpu.evaluation.structures import Structures
from nnunet_dpu.runtime.channels import plain_colours
from nnunet_dpu.scans import ending_of, frame_files, open_scan
from nnunet_dpu.scans.grid import Grid, Turn, closest_turn
from nnunet_dpu.scans.scan import Scan, reading

MAX_LABEL = 65535


def read_labels(path: Path, onto: Grid | None = None) -> tuple[np.ndarray, Grid]:
    """A label map's own values as integers (frame, z, y, x), turned to lie on `onto` if given, and its grid."""
    scan = open_scan(path)
    return _label_map(scan, path, onto), onto or scan.grid


def read_mask(path: Path, onto: Grid, structures: Structures | None) -> np.ndarray:
    """Labels in any form, as one label map (frame, z, y, x) on `onto`."""
    labels = Labels(path, structures)
    if structures and (labels.cropped or path.is_dir()):
        return np.stack([flattened(frame, onto.shape, structures) for frame in labels.read(onto)])
    return read_labels(path, onto)[0]


class Labels:
    """The labels at a path, with their header read. `a.seg.nrrd` may stand for `a.frame000.seg.nrrd` and the rest.

    Attributes:
        grids: That of each file, if there is one a frame.
        cropped: Whether they are a segmentation, whose grid may be any part of the scan's.
        left_out: The names of segments or files that are none of `structures`.
    """

    def __init__(self, path: Path, structures: Structures | None) -> None:
        self._path, self._structures = path, structures
        self._files: list[tuple[str, Path]] = []
        self.left_out: list[str] = []
        if path.is_dir():
            files = sorted(f for f in path.iterdir() if ending_of(f) and f.name[0] != "." and not f.is_dir())
            names = self._match([label_name(file) for file in files])
            self._files = [(name, file) for name, file in zip(names, files) if name]
        files = [self._files[0][1]] if self._files else [path] if path.exists() else frame_files(path) or [path]
        self._scans = {file: open_scan(file) for file in files}
        self._scan, self.grids = self._scans[files[0]], [scan.grid for scan in self._scans.values()]
        self.grid = self._scan.grid
        self.cropped = not self._files and any(re.match(r"Segment(ation|\d+)_", key) for key in self._scan.tags)

    def read(self, onto: Grid) -> list[Segments]:
        """The structures of each frame, as they lie on `onto`."""
        if self._files:
            return self._read_files(onto)
        if self.cropped:
            return [self._read_segmentation(scan, file, onto) for file, scan in self._scans.items()]
        return [by_value(pieces_of(frame), self._structures) for frame in _label_map(self._scan, self._path, onto)]

    def _read_files(self, onto: Grid) -> list[Segments]:
        frames: list[dict[str, list[Piece]]] = [{} for _ in range(self._scan.frames)]
        for name, file in self._files:
            masks = read_labels(file, onto)[0]
            if len(masks) != len(frames):
                raise DPUError(f"{file} has {len(masks)} frames, and {self._files[0][1].name} has {len(frames)}.")
            for segments, mask in zip(frames, masks):
                pieces = pieces_of(mask) if mask.any() else {}
                if len(pieces) > 1:
                    raise DPUError(f"{file} is named after one structure, but holds {len(pieces)} labels.")
                for piece in pieces.values():  # A copy of its box lets the rest of the file go.
                    segments.setdefault(name, []).append(piece._replace(values=piece.values.copy()))
        return list(frames)

    def _read_segmentation(self, scan: Scan, path: Path, onto: Grid) -> Segments:
        layers = _integers(scan.load(), path).reshape(-1, *scan.grid.shape)
        if not layers.any():  # Slicer saves that as one voxel, anywhere.
            return {}
        turn, start = _place(scan.grid, onto, path)
        found = {(n, p.label): p for n, layer in enumerate(turn(layers)) for p in pieces_of(layer, start).values()}
        if any(s.start < 0 or s.stop > size for piece in found.values() for s, size in zip(piece.box, onto.shape)):
            raise DPUError(f"{path} has segments outside the image. Is it of another scan?")
        named = _slicers_names(scan, path)
        if unclaimed := found.keys() - named.keys():
            raise DPUError(f"{path} holds the label {min(unclaimed)[1]}, which none of its segments has.")
        if all(named[layer, label] == f"Segment_{label}" and not layer for layer, label in found):
            return by_value({label: piece for (_, label), piece in found.items()}, self._structures)
        segments: dict[str, list[Piece]] = {}
        for key, name in zip(named, self._match(list(named.values()))):
            if name and key in found:
                segments.setdefault(name, []).append(found[key])
        return segments

    def _match(self, names: Sequence[str]) -> list[str | None]:
        """The structure that each name stands for. A stray name beside a missing structure may be a misspelling."""
        if self._structures is None:
            raise DPUError(
                f"{self._path} gives its structures by name ({listed(names)}). "
                "Name a dataset.json that gives their label values, with --dataset-json."
            )
        matches = [self._structures.called(name) for name in names]
        self.left_out = [name for name, match in zip(names, matches) if match is None]
        if self.left_out and (missing := [name for name in self._structures.members if name not in matches]):
            raise DPUError(
                f"{self._path} has no {listed(missing)}, but has {listed(self.left_out)}. "
                "Structures are matched by name: rename them, or remove those that are not to be scored."
            )
        return matches


def shared_grid(sides: Collection[Labels]) -> Grid:
    """The first whole image's grid or, if all may be cropped, one that holds them all."""
    if whole := [side.grid for side in sides if not side.cropped]:
        return whole[0]
    grids = [grid for side in sides for grid in side.grids if grid.shape != (1, 1, 1)] or [side.grid for side in sides][
        :1
    ]
    corners = np.concatenate([_corners(grid, grids[0]) for grid in grids])
    return _window(grids[0], corners.min(0), corners.max(0))


def _slicers_names(scan: Scan, path: Path) -> dict[tuple[int, int], str]:
    """By layer and label value. Before version 4.11, each segment was a layer of ones and did not say so."""
    names = {}
    with reading(path):
        for key, name in scan.tags.items():
            if match := re.fullmatch(r"(Segment(\d+)_)Name", key):
                layer, label = scan.tags.get(f"{match[1]}Layer", match[2]), scan.tags.get(f"{match[1]}LabelValue", 1)
                names[int(layer), int(label)] = name
    return names


def _place(grid: Grid, onto: Grid, path: Path) -> tuple[Turn, list[int]]:
    """The turn that aligns a cropped grid with `onto`, and where its first voxel then lies."""
    errors = []
    for whole in (onto, *onto.readings.values()):  # Slicer takes an ambiguous NIfTI header as ITK does.
        corners = _corners(grid, whole)
        try:
            return _turn(grid, _window(whole, corners.min(0), corners.max(0)), path), corners.min(0).tolist()
        except DPUError as error:
            errors.append(error)
    raise errors[0]


def _corners(grid: Grid, onto: Grid) -> np.ndarray:
    """Two opposite corners of `grid` as voxels of `onto`, if its voxels are those of `onto`."""
    if grid.direction is None or onto.direction is None:
        return np.array([np.zeros(3, int), np.array(onto.shape) - 1])
    turn = closest_turn(grid.direction, onto.direction)
    first = np.linalg.solve(onto.direction * onto.spacing, np.subtract(grid.origin, onto.origin)).round().astype(int)
    return np.array([first, first + (np.array(grid.shape)[list(turn.order)] - 1) * np.where(turn.flips, -1, 1)])


def _window(grid: Grid, first: np.ndarray, last: np.ndarray) -> Grid:
    origin = grid.origin if grid.direction is None else grid.origin + (grid.direction * grid.spacing) @ first
    return Grid(tuple((last - first + 1).tolist()), grid.spacing, grid.direction, origin)


def _turn(grid: Grid, onto: Grid, path: Path) -> Turn:
    try:
        return grid.turn_onto(onto)
    except DPUError as error:
        raise DPUError(f"{path} is on another grid: {error}.") from None


def _label_map(scan: Scan, path: Path, onto: Grid | None) -> np.ndarray:
    turn = Turn() if onto is None or onto is scan.grid else _turn(scan.grid, onto, path)
    values = plain_colours(scan.load(), 1)
    if values.shape[1] != 1:
        raise DPUError(f"{path} has {values.shape[1]} channels or colours. Expected one label value a voxel.")
    return turn(_integers(values[:, 0], path))


def _integers(values: np.ndarray, path: Path) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    whole = np.rint(values) if values.dtype.kind == "f" else values
    if not 0 <= whole.min() <= whole.max() <= MAX_LABEL or (whole is not values and abs(whole - values).max() > 0.01):
        raise DPUError(f"{path} is not a label map: expected whole numbers from 0 to {MAX_LABEL}.")
    return whole.astype(np.uint16)
