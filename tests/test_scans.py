"""The scans that users bring."""

import gzip
import itertools
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import nibabel
import numpy as np
import pytest
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.transform import Rotation
from toys import LPS, PICTURES, cli, heart, load, read, save, toy_model

from nnunet_dpu.runtime import DPUError, Segmenter
from nnunet_dpu.runtime import spec as model_file
from nnunet_dpu.runtime.grid import Grid, direction_of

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


def test_names_and_clutter(predict, tmp_path, expected):
    for name in ["patient01", "a_0000", "case_0001", "case_0002", "Müller [1] v1.2 (é)_0000"]:
        save(tmp_path / "in" / f"{name}.nii.gz", IMAGE)
    for name in ["._a_0000.nii.gz", ".DS_Store", "Thumbs.db", "notes.txt"]:
        (tmp_path / "in" / name).write_text("clutter")
    assert predict() == 0
    assert names(tmp_path / "out") == [
        f"{n}.nii.gz" for n in ["Müller [1] v1.2 (é)", "a", "case_0001", "case_0002", "patient01"]
    ]
    assert all(np.array_equal(load(file), expected) for file in (tmp_path / "out").iterdir())
    assert predict(source="in/a_0000.nii.gz", output="one") == 0
    assert names(tmp_path / "one") == ["a.nii.gz"]


def test_refusals_write_nothing(predict, tmp_path, capsys):
    assert predict() == 1
    assert "No scan" in capsys.readouterr().err
    before = save(tmp_path / "in/a.nii.gz", IMAGE).read_bytes()
    assert predict(output="in") == 1
    assert "would replace" in capsys.readouterr().err
    save(tmp_path / "in/A_0000.nii", IMAGE)
    assert predict() == 1
    assert "would both be" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert (tmp_path / "in/a.nii.gz").read_bytes() == before


@pytest.mark.parametrize("ending", [".nii", ".NII.GZ", ".nrrd", ".NRRD", ".mha", ".MHA", ".mhd", ".nhdr"])
def test_formats(predict, tmp_path, expected, ending):
    image = SimpleITK.ReadImage(save(tmp_path / "a.nii.gz", IMAGE))
    image.SetOrigin((3, 4, 5))
    SimpleITK.WriteImage(image, tmp_path / f"in/a{ending.lower()}")
    (tmp_path / f"in/a{ending.lower()}").rename(tmp_path / f"in/a{ending}")
    assert predict() == 0
    (mask,) = map(SimpleITK.ReadImage, (tmp_path / "out").iterdir())
    assert np.array_equal(SimpleITK.GetArrayFromImage(mask).T, expected)
    assert (mask.GetOrigin(), mask.GetSpacing(), mask.GetDirection()) == (
        image.GetOrigin(),
        image.GetSpacing(),
        image.GetDirection(),
    )


@given(st.sampled_from(range(48)), st.tuples(*[st.sampled_from([0, 20, 45, 60, 90, 135])] * 3), st.booleans())
def test_axis_order_and_flips_never_matter(model, tmp_path_factory, turn, degrees, through_itk):
    folder, affine = tmp_path_factory.mktemp("turned"), LPS.copy()
    affine[:3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() @ affine[:3]
    stored = nibabel.Nifti1Image(IMAGE, affine).as_reoriented(TURNS[turn])
    plain = Segmenter(model).segment_file(save(folder / "a.nii", IMAGE, affine)).T
    path = save(folder / "b.nii", np.asarray(stored.dataobj), stored.affine)
    found = (
        SimpleITK.GetArrayFromImage(Segmenter(model).segment_image(SimpleITK.ReadImage(path)))
        if through_itk
        else Segmenter(model).segment_file(path)
    )
    assert np.array_equal(found.T, nibabel.apply_orientation(plain, TURNS[turn]))


@pytest.mark.parametrize("turn", TURNS[::5])
def test_orientation_codes_are_nibabels(turn):
    affine = nibabel.Nifti1Image(IMAGE, LPS).as_reoriented(turn).affine
    code = "".join(nibabel.aff2axcodes(affine))
    assert np.array_equal(direction_of(code), np.sign(affine[:3, 2::-1]))
    assert Grid((1, 1, 1), None, direction_of(code)).orientation == code


@pytest.mark.parametrize("dimensions", [2, 3])
def test_oblique_thick_slices_stay_slices(tmp_path, dimensions):
    segmenter, affine = Segmenter(toy_model(tmp_path / "m.onnx", dimensions=dimensions)), LPS.copy()
    affine[:3] = Rotation.from_euler("x", 60, degrees=True).as_matrix() @ affine[:3]
    straight = segmenter.segment_file(save(tmp_path / "a.nii", IMAGE))
    assert np.array_equal(segmenter.segment_file(save(tmp_path / "b.nii", IMAGE, affine)), straight)


def test_shear_is_kept_and_free_text_is_not(predict, tmp_path, expected):
    affine = LPS.copy()
    affine[0, 2] = 0.4
    image = nibabel.Nifti1Image(IMAGE, affine)
    image.header.set_zooms((1.5, 1.5, 8))
    image.header["descrip"] = b"Doe^Jane"
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension(6, b"Doe^Jane"))
    nibabel.save(image, tmp_path / "in/a.nii")
    assert predict() == 0
    np.testing.assert_allclose(nibabel.load(tmp_path / "out/a.nii").affine, affine, atol=1e-6)
    assert np.array_equal(load(tmp_path / "out/a.nii"), expected)
    assert b"Doe" not in (tmp_path / "out/a.nii").read_bytes()


@pytest.mark.parametrize(
    "kind", ["scaled", "float64", "big-endian", "nifti2", "metres", "unit sform", "no orientation", "fourth axis"]
)
def test_ways_to_store_a_nifti(predict, tmp_path, expected, kind, capfd):
    voxels = {"scaled": -IMAGE, "float64": IMAGE.astype(float), "fourth axis": IMAGE[..., None]}.get(kind, IMAGE)
    header = (nibabel.Nifti2Image if kind == "nifti2" else nibabel.Nifti1Image)(voxels, LPS).header
    header = header.as_byteswapped(">") if kind == "big-endian" else header
    header.set_slope_inter(-1 if kind == "scaled" else 1, 0)
    if kind == "metres":
        header.set_zooms((0.0015, 0.0015, 0.008))
        header.set_sform(LPS / [1000, 1000, 1000, 1])
        header.set_xyzt_units("meter")
    elif kind in ("unit sform", "no orientation"):
        header.set_sform(np.sign(LPS), code=2 * (kind == "unit sform"))
    with (tmp_path / "in/a.nii").open("wb") as file:
        header.write_to(file)
        file.write(voxels.astype(header.get_data_dtype()).tobytes("F"))
    assert predict() == 0
    assert np.array_equal(load(tmp_path / "out/a.nii"), expected.reshape(voxels.shape))
    assert not capfd.readouterr().err


def test_cine_gives_a_mask_a_frame(predict, tmp_path, expected):
    save(tmp_path / "in/a.nii.gz", np.stack([IMAGE, 0 * IMAGE, 0 * IMAGE + 7, IMAGE], -1))
    assert predict("--probabilities") == 0
    assert np.array_equal(
        load(tmp_path / "out/a.nii.gz"), np.stack([expected, 0 * expected, 0 * expected, expected], -1)
    )
    assert np.array_equal(np.load(tmp_path / "out/a.npz")["probabilities"].argmax(1).T, load(tmp_path / "out/a.nii.gz"))


@pytest.mark.parametrize("dimensions", [2, 3])
def test_flat_and_tiny_images(predict, tmp_path, dimensions):
    for name, voxels in {"a": IMAGE[..., 0], "b": IMAGE[..., :1], "c": IMAGE[18:21, 10:15, :2]}.items():
        save(tmp_path / f"in/{name}.nii", voxels)
    assert predict(model=toy_model(tmp_path / "m.onnx", dimensions=dimensions)) == 0
    flat, single, tiny = (load(tmp_path / f"out/{name}.nii") for name in "abc")
    assert single.any()
    assert np.array_equal(flat[..., None], single)
    assert tiny.shape == (3, 5, 2)


def test_nan_voxels_are_counted(predict, tmp_path, expected, capsys):
    voxels = IMAGE.astype(np.float32)
    voxels[2, 3, :3] = np.nan, np.inf, -np.inf
    save(tmp_path / "in/a.nii", voxels)
    assert predict() == 0
    assert "a: 3 NaN or infinite" in capsys.readouterr().err
    assert (load(tmp_path / "out/a.nii") == expected).mean() > 0.99


def test_channels(predict, tmp_path, capsys):
    turned = nibabel.Nifti1Image(IMAGE, LPS).as_reoriented(TURNS[13])
    for name in ["good_0000", "good_0001", "turned_0000", "lone_0000", "late_0001", "coarse_0000"]:
        save(tmp_path / f"in/{name}.nii", IMAGE)
    nibabel.save(turned, tmp_path / "in/turned_0001.nii")
    save(tmp_path / "in/coarse_0001.nii", IMAGE, LPS * [2, 2, 1, 1])
    model = toy_model(tmp_path / "m.onnx", channels=2)
    assert predict(model=model) == 1
    errors = capsys.readouterr().err
    assert "lone: It has 1 channel, and the model takes 2. Channel 0001 (T2) is missing" in errors
    assert "late: Channel 0000 is missing" in errors
    assert "coarse: Channel 0001 (T2) is not on the grid" in errors
    assert names(tmp_path / "out") == ["good.nii", "turned.nii"]
    assert np.array_equal(load(tmp_path / "out/good.nii"), load(tmp_path / "out/turned.nii"))
    assert np.array_equal(
        Segmenter(model).segment_file(tmp_path / "in/good_0000.nii").T, load(tmp_path / "out/good.nii")
    )


def test_pictures(predict, tmp_path, capsys):
    grey = Image.fromarray((IMAGE[..., 0] // 4).astype(np.uint8))
    pictures = {f"{mode}.png": grey.convert(mode) for mode in ("L", "RGB", "RGBA", "P")}
    pictures |= {
        "deep.png": Image.fromarray(np.array(grey).astype(np.uint16) * 257),
        "t.tif": grey,
        "u.TIFF": grey.convert("RGB"),
        "b.bmp": grey,
    }
    for name, picture in pictures.items():
        picture.save(tmp_path / "in" / name, dpi=(300, 300))
    Image.fromarray((IMAGE[..., :3] // 4).astype(np.uint8)).save(tmp_path / "in/colour.png")
    assert predict(model=toy_model(tmp_path / "m.onnx", **PICTURES)) == 1
    assert "colour: It has 3 channels, and the model takes 1" in capsys.readouterr().err
    masks = [np.array(Image.open(file)) for file in (tmp_path / "out").iterdir()]
    assert len(masks) == len(pictures)
    assert all(mask.any() and np.array_equal(mask, masks[0]) for mask in masks)
    assert predict(source="in/L.png") == 1
    assert "no voxel spacing" in capsys.readouterr().err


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
def test_damage_that_itk_overlooks(model, tmp_path, ending):
    path = tmp_path / f"a{ending}"
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(IMAGE.T), path, ending == ".mha")
    (tmp_path / "a.json").write_text('{"spacing": [8, 1.5, 1.5]}')
    assert Segmenter(model).segment_file(path).shape == IMAGE.T.shape
    content = path.read_bytes()
    path.write_bytes(content[:2000] + bytes(500) + content[2500:] if ending == ".mha" else content[:-1000])
    with pytest.raises(DPUError, match="damaged"):
        Segmenter(model).segment_file(path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that takes any bytes")
def test_a_name_that_is_not_utf8_fails_alone(predict, tmp_path, capfd):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(IMAGE.T), tmp_path / "in/z.nrrd")
    shutil.copy(tmp_path / "in/z.nrrd", tmp_path / "in/caf\udce9.nrrd")
    assert predict() == 1
    assert "not UTF-8" in capfd.readouterr().err
    assert names(tmp_path / "out") == ["z.nrrd"]


def test_lax_nifti_headers_and_unconverted_units(model, tmp_path):
    image = nibabel.Nifti1Image(IMAGE[..., :1], LPS)
    expected = Segmenter(model).segment_file(save(tmp_path / "a.nii", IMAGE[..., :1]))
    header = image.header
    header["sform_code"], header["qform_code"], header["vox_offset"] = 0, 1, 352
    header["pixdim"][[0, 3]] = 0
    header.set_xyzt_units("micron")
    (tmp_path / "b.nii").write_bytes(header.binaryblock + bytes(4) + IMAGE[..., :1].tobytes("F"))
    trained_with_nibabel = toy_model(tmp_path / "m.onnx", changes={"reader": "nibabel"})
    assert np.array_equal(Segmenter(trained_with_nibabel).segment_file(tmp_path / "b.nii"), expected)


def test_a_flipped_bit_is_noticed(model, tmp_path):
    content = bytearray(gzip.compress(save(tmp_path / "a.nii", IMAGE).read_bytes(), 0))
    content[5000] ^= 1
    (tmp_path / "b.nii.gz").write_bytes(content)
    with pytest.raises(DPUError, match="damaged"):
        Segmenter(model).segment_file(tmp_path / "b.nii.gz")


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


def test_parts_and_skipping(predict, tmp_path, capsys):
    for name in "abcde":
        save(tmp_path / f"in/{name}.nii", IMAGE)
    assert predict("-num_parts", 2, "-part_id", 1) == 0
    assert names(tmp_path / "out") == ["b.nii", "d.nii"]
    assert predict("--skip-finished", "--timing", "--threads", 3) == 0
    printed = capsys.readouterr().out
    assert "Wrote 3 of 3" in printed
    assert "network" in printed
    assert predict("-num_parts", 2, "-part_id", 2) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs setrlimit")
def test_a_full_disk_leaves_no_partial_mask(model, predict, tmp_path):
    image = SimpleITK.ReadImage(save(tmp_path / "in/a.nii", IMAGE))
    for name in ("b.nrrd", "c.mha", "d.nii.gz"):
        SimpleITK.WriteImage(image, tmp_path / "in" / name)
    limited = "import resource as r, runpy; "
    limited += "r.setrlimit(r.RLIMIT_FSIZE, (450, 450)); runpy.run_module('nnunet_dpu', {}, '__main__')"
    run = subprocess.run(
        [sys.executable, "-B", "-c", limited, "predict", "-m", model, "-i", "in", "-o", "out"],
        cwd=tmp_path,
        capture_output=True,
    )
    assert (run.returncode, run.stderr.count(b"Failed: "), names(tmp_path / "out")) == (1, 4, [])
    assert predict("--skip-finished") == 0
    assert len(names(tmp_path / "out")) == 4


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_predict_needs_no_torch_socket_or_shared_memory(model, tmp_path):
    scan, trace = save(tmp_path / "a.nii.gz", IMAGE), tmp_path / "trace"
    command = [sys.executable, "-m", "nnunet_dpu", "predict", "-m", model, "-i", scan, "-o", tmp_path / "out"]
    subprocess.run(["strace", "-f", "-e", "trace=network,openat", "-o", trace, *command], check=True)
    calls = trace.read_text()
    assert "a.nii.gz" in calls
    assert not [word for word in ("socket(", "connect(", "/dev/shm", "/torch/", "/nnunetv2/") if word in calls]


def test_the_api_from_many_threads(model, tmp_path):
    segmenter, images = (
        Segmenter(model),
        [heart(seed, (30 + seed, 41, 3))[0].T.astype(np.float32) for seed in range(16)],
    )
    copies = [image.copy() for image in images]
    with ThreadPoolExecutor(8) as pool:
        masks = list(pool.map(lambda image: segmenter.segment_array(image, (8, 1.2, 1.4)), images))
    for image, copy, mask in zip(images, copies, masks):
        assert np.array_equal(image, copy)
        assert np.array_equal(mask, segmenter.segment_array(image, (8, 1.2, 1.4)))
    scan = save(tmp_path / "a.nii.gz", IMAGE)
    assert np.array_equal(segmenter.segment_file(scan, tmp_path / "b.nii.gz"), read(tmp_path / "b.nii.gz"))
    for output, message in [(scan, "would replace"), (tmp_path / "b.png", "must end in")]:
        with pytest.raises(DPUError, match=message):
            segmenter.segment_file(scan, output)
    with pytest.raises(DPUError, match="spacing"):
        segmenter.segment_array(images[0], (8, 0, 1))


def test_bad_model_files(model, tmp_path, monkeypatch, capsys):
    content = model.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "FORMAT_VERSION", 99)
        newer = toy_model(tmp_path / "newer.onnx").read_bytes()
    flipped = content[:300] + bytes([content[300] ^ 1]) + content[301:]
    foreign = content.replace(b"nnunet-dpu model", b"some other model")
    for bad, message in [
        (content[:400], "truncated"),
        (flipped, "damaged"),
        (foreign, "not an nnunet-dpu"),
        (b"", "not an"),
        (newer, "Upgrade"),
    ]:
        (tmp_path / "m.onnx").write_bytes(bad)
        assert cli("info", tmp_path / "m.onnx") == 1
        assert message in capsys.readouterr().err
    assert cli("info", model, "--json") == 0
    assert json.loads(capsys.readouterr().out)["orientation"] == "LPS"


def test_cuda_is_never_swapped_for_the_cpu(model, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(DPUError, match="onnxruntime-gpu"):
        Segmenter(model, device="cuda")
