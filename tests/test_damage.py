"""Damaged files, impossible headers and voxels that hold no measurement."""

import contextlib
import gzip
import re

import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
from scans import IMAGE, names, write_nifti
from toys import LPS, PICTURES, load, make_setup, read, save, toy_model, toy_spec

from nnunet_dpu.runtime import DPUError, Segmenter
from nnunet_dpu.runtime.preparation import prepare
from nnunet_dpu.scans import open_scan
from nnunet_dpu.scans.grid import Grid

pytest_plugins = ["scans"]


def test_nan_voxels_are_counted(predict, tmp_path, expected, capsys):
    voxels = IMAGE.astype(np.float32)
    voxels[2, 3, :3] = np.nan, np.inf, -np.inf
    save(tmp_path / "in/a.nii", voxels)
    assert predict() == 0
    assert "a: 3 NaN or infinite" in capsys.readouterr().err
    assert (load(tmp_path / "out/a.nii") == expected).mean() > 0.99


@pytest.mark.parametrize("ending", [".nii.gz", ".nii", ".nrrd", ".mha", ".gipl", ".png", ".tif"])
@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("kept", [0, 0.7])
def test_a_truncated_file_fails_alone(predict, tmp_path, capsys, ending, compressed, kept):
    flat = ending in (".png", ".tif")
    image = SimpleITK.GetImageFromArray(IMAGE.T[0].astype(np.uint16) if flat else IMAGE.T)
    SimpleITK.WriteImage(image, tmp_path / f"in/good{ending}", compressed)
    content = (tmp_path / f"in/good{ending}").read_bytes()
    (tmp_path / f"in/bad{ending}").write_bytes(content[: int(kept * len(content))])
    assert predict(model=toy_model(tmp_path / "m.onnx", **PICTURES)) == 1
    assert f"bad{ending} is truncated" in capsys.readouterr().err
    assert names(tmp_path / "out") == [f"good{ending}"]


@pytest.mark.parametrize("ending", [".mha", ".tif"])
def test_damage_that_libraries_overlook(model, tmp_path, ending):
    path = tmp_path / f"a{ending}"
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(IMAGE.T), path, ending == ".mha")
    (tmp_path / "a.json").write_text('{"spacing": [8, 1.5, 1.5]}')
    assert Segmenter(model).segment_file(path).shape == IMAGE.T.shape
    content = path.read_bytes()
    path.write_bytes(content[:2000] + bytes(500) + content[2500:] if ending == ".mha" else content[:-1000])
    with pytest.raises(DPUError, match="damaged"):
        Segmenter(model).segment_file(path)


@pytest.mark.parametrize(("kind", "name"), [(nibabel.Nifti1Image, "b.nii.gz"), (nibabel.MGHImage, "b.mgz")])
def test_a_flipped_bit_is_noticed(model, tmp_path, kind, name):
    content = bytearray(gzip.compress(kind(IMAGE, LPS).to_bytes(), 0))
    content[5000] ^= 1
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DPUError, match="damaged"):
        Segmenter(model).segment_file(tmp_path / name)


def test_size_limits(predict, tmp_path, capsys):
    header = nibabel.Nifti1Image(IMAGE, LPS).header
    header.set_data_shape((30000, 30000, 30000))
    (tmp_path / "in/huge.nii").write_bytes(header.binaryblock + bytes(4))
    save(tmp_path / "in/microns.nii", IMAGE, LPS * [1000, 1000, 1000, 1])
    save(tmp_path / "in/metres.nii", IMAGE, LPS / [1000, 1000, 1000, 1])
    assert predict() == 1
    errors = capsys.readouterr().err
    assert "huge: Its header claims 30000 × 30000 × 30000" in errors
    assert errors.count("is that in millimetres?") == 2


def test_a_small_file_cannot_become_a_huge_scan():
    with pytest.raises(DPUError, match="times as many voxels"):
        prepare(IMAGE.T[None], Grid(IMAGE.T.shape, (8, 200, 200)), toy_spec(make_setup()))


@pytest.mark.parametrize("ending", [".nii", ".nii.gz"])
def test_nifti_offsets_lengths_and_types(predict, tmp_path, expected, capsys, ending):
    write_nifti(tmp_path / f"in/offset{ending}", IMAGE, vox_offset=0)
    write_nifti(tmp_path / f"in/narrow{ending}", IMAGE, dim=[3, 39, 34, 5, 1, 1, 1, 1])
    write_nifti(tmp_path / f"in/typeless{ending}", IMAGE, datatype=0)
    assert predict() == 1
    errors = capsys.readouterr().err
    assert re.search("narrow: .* more voxels than its header", errors)
    assert re.search("typeless: .* datatype is 0", errors)
    assert names(tmp_path / "out") == [f"offset{ending}"]
    assert np.array_equal(load(tmp_path / f"out/offset{ending}"), expected)


@pytest.mark.parametrize("ending", [".mha", ".nrrd"])
@pytest.mark.parametrize("compressed", [False, True])
def test_sizes_smaller_than_the_data(tmp_path, ending, compressed):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(IMAGE.T), path := tmp_path / f"a{ending}", compressed)
    path.write_bytes(path.read_bytes().replace(b"40 34 5", b"39 34 5"))
    with pytest.raises(DPUError, match="more voxels than its header"):
        open_scan(path).load()


def test_metaimage_headers(predict, tmp_path, expected, capsys):
    SimpleITK.WriteImage(SimpleITK.ReadImage(save(tmp_path / "a.nii", IMAGE)), tmp_path / "a.mha", True)
    content = (tmp_path / "a.mha").read_bytes()
    for name, line in {"missing": b"", "short": b"CompressedDataSize = 99\n"}.items():
        (tmp_path / f"in/{name}.mha").write_bytes(re.sub(rb"CompressedDataSize.*\n", line, content))
    for axes in (0, 1, 99999):
        (tmp_path / f"in/axes{axes}.mha").write_bytes(content.replace(b"NDims = 3", b"NDims = %d" % axes))
    (tmp_path / "in/printf.mha").write_bytes(content.replace(b"LOCAL", b"%s"))
    assert predict() == 1
    assert len(re.findall(r"axes(\d+): .* NDims is \1,", capsys.readouterr().err)) == 3
    assert all(np.array_equal(read(tmp_path / f"out/{name}.mha").T, expected) for name in ("missing", "short"))


@pytest.mark.parametrize(
    "options", [{}, {"metadata": None}, {"truncate": True}, {"imagej": True}, {"ome": True}, {"compression": "zlib"}]
)
def test_a_cut_tiff_stack_is_never_a_shorter_one(tmp_path, options):
    volume, path = IMAGE.T[:, :8, :8].astype(np.uint16), tmp_path / "a.tif"
    tifffile.imwrite(path, volume, **options)
    content = path.read_bytes()
    for length in range(0, len(content), 23):
        path.write_bytes(content[:length])
        with contextlib.suppress(DPUError):
            assert np.array_equal(open_scan(path).load(), volume[None, None])


@pytest.mark.parametrize("markers", [[-32767], [32767], [-32768, 32767], [-3e38]])
def test_marker_values_are_clipped(model, expected, caplog, markers):
    voxels = IMAGE.astype(np.float32 if markers == [-3e38] else np.int16)
    voxels[3, 4, : len(markers)] = markers
    assert (expected == Segmenter(model).segment_array(voxels.T, (8, 1.5, 1.5)).T).mean() > 0.99
    assert f"{len(markers)} voxels far outside" in caplog.text
    assert voxels[3, 4, 0] == voxels.dtype.type(markers[0])


@pytest.mark.parametrize("kind", ["hot spots", "sparse", "few zeros"])
def test_real_extremes_are_kept(kind):
    rng, shape = np.random.default_rng(0), (9, 64, 64)
    voxels = {
        "hot spots": rng.uniform(1, 2, shape) + 500 * np.exp(-((np.indices(shape) - 4) ** 2).sum(0) / 3),
        "sparse": 1 + 999 * (rng.random(shape) < 1e-3),
        "few zeros": rng.normal(1000, 5, shape) * (rng.random(shape) > 1e-3),
    }[kind]
    found = prepare(voxels[None], Grid(shape, (8, 1.6, 1.6)), toy_spec(make_setup())).image[0]
    np.testing.assert_allclose(found, (voxels - voxels.mean()) / voxels.std(), rtol=1e-3, atol=1e-3)
