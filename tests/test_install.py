"""The runtime-only install, tried by hiding every package that `runtime/pyproject.toml` does not bring."""

import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from scans import IMAGE, names, write_nifti, write_nrrd
from scipy import ndimage
from test_dicom import series, write

from nnunet_dpu.runtime.holes import filled

ROOT = Path(__file__).parents[1]
FULL, RUNTIME = (tomllib.loads((ROOT / path / "pyproject.toml").read_text())["project"] for path in (".", "runtime"))


def brought_by(requirements):
    needed = [one for one in map(Requirement, requirements) if not one.marker or one.marker.evaluate({"extra": ""})]
    return {canonicalize_name(one.name) for one in needed}.union(
        *(brought_by(metadata.requires(one.name) or []) for one in needed)
    )


@pytest.fixture(scope="module")
def run():
    kept = brought_by(RUNTIME["dependencies"]) | {"nnunet-dpu"}
    owners = metadata.packages_distributions().items()
    hidden = [name for name, of in owners if kept.isdisjoint(map(canonicalize_name, of)) and name != "__pycache__"]
    assert {"torch", "scipy", "SimpleITK", "nibabel"} <= {*hidden}
    code = f"""if True:
        import sys
        class Hide:
            def find_spec(name, path=None, target=None):
                if name in {hidden}:
                    raise ModuleNotFoundError(name, name=name)
        sys.meta_path.insert(0, Hide)
        from nnunet_dpu.cli.main import main
        sys.exit(main())"""
    return lambda *words: subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)


def test_the_lists_of_dependencies_agree():
    everything = set(RUNTIME["dependencies"]).union(*RUNTIME["optional-dependencies"].values())
    listed = {line for line in (ROOT / "requirements-runtime.txt").read_text().splitlines() if line[0] != "#"}
    assert everything == listed < set(FULL["dependencies"])
    assert all(FULL[key] == RUNTIME[key] for key in ("name", "license", "requires-python", "scripts"))


@pytest.mark.parametrize("name", ["seg.nrrd", "dicom-seg"])
def test_prediction_needs_nothing_else(run, model, tmp_path, name):
    write(tmp_path / "in/a", series(IMAGE.T[None].astype(np.int16)))
    if name != "dicom-seg":
        write_nifti(tmp_path / "in/b.nii.gz", IMAGE)
    done = run(
        "predict", "-m", model, "-i", tmp_path / "in", "-o", tmp_path / "out", "--format", name, "--volumes", "--review"
    )
    assert done.returncode == 0, done.stderr
    assert {"review.html", "volumes.csv"} < {*names(tmp_path / "out")}


def test_a_missing_piece_is_named_with_its_command(run, model, tmp_path):
    slices = series(IMAGE.T[None].clip(0).astype(np.uint16))
    for tags in slices:
        tags.PixelData = pydicom.encaps.encapsulate([imagecodecs.ljpeg_encode(tags.pixel_array)])
        tags.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLosslessSV1
    write(tmp_path / "in/a", slices)
    write_nrrd(tmp_path / "in/b.nrrd", IMAGE)
    write_nifti(tmp_path / "in/e.nii", IMAGE)
    for name in ("c.tif", "d.mgz"):
        (tmp_path / "in" / name).touch()
    done = run("predict", "-m", model, "-i", tmp_path / "in", "-o", tmp_path / "out")
    assert done.returncode == 1 and names(tmp_path / "out") == ["e.nii"]
    lines = [line for line in done.stderr.splitlines() if line]
    packages = ["imagecodecs", "SimpleITK", "tifffile imagecodecs", "nibabel"]
    assert [line.rpartition("Run: pip install ")[2] for line in lines] == packages
    done = run("distill", tmp_path, "-o", tmp_path / "a.onnx")
    assert done.returncode == 1 and done.stderr.endswith("run: pip install .\n") and "Traceback" not in done.stderr


@given(st.tuples(*[st.integers(1, 12)] * 3), st.floats(0, 1))
def test_holes_are_filled_as_scipy_fills_them(shape, density):
    mask = np.random.default_rng(0).random(shape) < density**0.3
    np.testing.assert_array_equal(filled(mask), ndimage.binary_fill_holes(mask))
