"""A small scan, its mask and the command: a pytest plugin that the tests also import, hence PYTEST_DONT_REWRITE."""

import gzip
import itertools

import nibabel
import numpy as np
import pytest
from toys import LPS, cli, heart

from nnunet_dpu.runtime import Segmenter

IMAGE = heart()[0]
TURNS = [
    np.column_stack([order, flips])
    for order in itertools.permutations(range(3))
    for flips in itertools.product([1, -1], repeat=3)
]


@pytest.fixture(scope="module")
def expected(model):
    mask = Segmenter(model).segment_array(IMAGE.T, (8, 1.5, 1.5)).T
    assert len(np.unique(mask)) == 4
    assert not np.array_equal(Segmenter(model).segment_array(IMAGE.T[:, ::-1], (8, 1.5, 1.5))[:, ::-1].T, mask)
    return mask


@pytest.fixture
def predict(model, tmp_path):
    """Runs the command from `in` to `out`."""
    (tmp_path / "in").mkdir()
    return lambda *options, model=model, source="in", output="out": cli(
        "predict", "-m", model, "-i", tmp_path / source, "-o", tmp_path / output, *options
    )


def names(folder):
    return sorted(file.name for file in folder.iterdir())


def write_nifti(path, voxels, affine=LPS, **fields):
    """A file whose header has these raw `fields`, which nibabel would mend or refuse."""
    header = nibabel.Nifti1Image(voxels, affine).header
    for name, value in ({"vox_offset": 352} | fields).items():
        header[name] = value
    content = header.binaryblock + bytes(4) + voxels.tobytes("F")
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def write_nrrd(path, voxels, *lines, scale=1):
    """int16 voxels (x, y, z), after a list axis if they have four, with the spacing of `LPS` times `scale`."""
    listed = voxels.ndim == 4
    steps = [f"({x},{y},{z})" for x, y, z in np.diag([1.5, 1.5, 8]) * scale]
    header = [
        "NRRD0005",
        "type: short",
        f"dimension: {voxels.ndim}",
        "space: LPS",
        "sizes: " + " ".join(map(str, voxels.shape)),
        "space directions: " + " ".join(["none"] * listed + steps),
        "kinds: " + " ".join(["list"] * listed + ["space"] * 3),
        "encoding: raw",
        "endian: little",
        f"space origin: ({scale},0,0)",
        *lines,
    ]
    path.write_bytes("\n".join([*header, "\n"]).encode() + voxels.astype("<i2").tobytes("F"))
    return path
