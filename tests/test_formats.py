"""File formats, and the ways to store voxels in them."""

import imagecodecs
import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
from PIL import Image
from scans import IMAGE, TURNS, names, write_nrrd
from toys import LPS, PICTURES, load, read, save, toy_model

from nnunet_dpu.runtime import Segmenter
from nnunet_dpu.runtime.channels import plain_colours
from nnunet_dpu.scans import open_scan

pytest_plugins = ["scans"]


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
    pictures = {f"{mode}.png": grey.convert(mode) for mode in ("L", "LA", "RGB", "RGBA", "P")}
    pictures |= {
        "deep.png": Image.fromarray(np.array(grey).astype(np.uint16) * 257),
        "t.tif": grey,
        "u.TIFF": grey.convert("RGB"),
        "v.tif": grey.convert("LA"),
        "w.tif": grey.convert("P").remap_palette(np.random.default_rng(0).permutation(256).tolist()),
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


def test_analyze_and_freesurfer(predict, tmp_path, expected):
    turned = nibabel.Nifti1Image(IMAGE, LPS).as_reoriented(TURNS[13])
    nibabel.save(nibabel.AnalyzeImage(IMAGE, LPS), tmp_path / "in/analyze.hdr")
    nibabel.save(nibabel.Nifti1Pair(turned.dataobj, turned.affine), tmp_path / "in/pair.hdr")
    nibabel.save(nibabel.MGHImage(turned.dataobj, turned.affine), tmp_path / "in/surfer.mgz")
    assert predict() == 0
    assert np.array_equal(load(tmp_path / "out/analyze.nii.gz"), expected)
    for name in ("pair.nii.gz", "surfer.mgz"):
        assert np.array_equal(load(tmp_path / "out" / name), nibabel.apply_orientation(expected, TURNS[13]))
        np.testing.assert_allclose(nibabel.load(tmp_path / "out" / name).affine, turned.affine, atol=1e-4)


def test_jpeg_gets_a_lossless_mask(predict, tmp_path):
    Image.fromarray((IMAGE[..., 0] // 4).astype(np.uint8)).save(tmp_path / "in/a.JPG")
    Image.open(tmp_path / "in/a.JPG").save(tmp_path / "in/b.png")
    assert predict(model=toy_model(tmp_path / "m.onnx", **PICTURES)) == 0
    assert read(tmp_path / "out/a.png").any()
    assert np.array_equal(read(tmp_path / "out/a.png"), read(tmp_path / "out/b.png"))


@pytest.mark.parametrize("samples", [2, 3])
def test_deep_png_keeps_its_bits(tmp_path, samples):
    grey = IMAGE[..., 0].astype(np.uint16)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(np.ascontiguousarray(np.stack([grey] * samples, -1))))
    assert np.array_equal(plain_colours(open_scan(tmp_path / "a.png").load(), 1), grey[None, None, None])


def test_grey_as_colours_in_a_nifti(predict, tmp_path):
    grey = (IMAGE // 4).astype(np.uint8)
    save(tmp_path / "in/grey.nii", grey)
    save(tmp_path / "in/vector.nii", np.stack([grey] * 3, -1)[:, :, :, None])
    for bands in ("RGB", "RGBA"):
        packed = np.stack([grey, grey, grey, 0 * grey + 255][: len(bands)], -1)
        save(tmp_path / f"in/{bands}.nii", packed.view([(band, "u1") for band in bands])[..., 0])
    assert predict() == 0
    assert len({file.read_bytes() for file in (tmp_path / "out").iterdir()}) == 1


def test_channels_along_a_fourth_axis(predict, tmp_path):
    channels = [IMAGE, IMAGE[::-1]]
    for index, voxels in enumerate(channels):
        save(tmp_path / f"in/apart_000{index}.nii", voxels)
    together = save(tmp_path / "in/together.nii", np.stack(channels, -1))
    SimpleITK.WriteImage(SimpleITK.ReadImage(together), tmp_path / "in/meta.mha")
    model = toy_model(tmp_path / "m.onnx", channels=2)
    assert predict(model=model) == 0
    expected = read(tmp_path / "out/apart.nii")
    assert np.array_equal(load(tmp_path / "out/together.nii").T, expected)
    assert np.array_equal(read(tmp_path / "out/meta.mha"), expected)
    assert np.array_equal(Segmenter(model).segment_file(together), expected)


def test_slicer_sequences_and_layers(predict, tmp_path, expected):
    voxels = np.stack([IMAGE, 0 * IMAGE, IMAGE])
    write_nrrd(tmp_path / "in/a.seq.nrrd", voxels, "axis 0 index values:=0 0.5 1", "Patient:=Doe")
    assert predict() == 0
    written = open_scan(tmp_path / "out/a.seq.nrrd")
    assert np.array_equal(written.load()[:, 0], [expected.T, 0 * expected.T, expected.T])
    assert written.tags == {"axis 0 index type": "numeric", "axis 0 index values": "0 0.5 1"}
    layers = open_scan(write_nrrd(tmp_path / "a.seg.nrrd", voxels, "Segment0_Name:=Côte: 1"))
    assert (layers.frames, layers.components, layers.tags) == (1, 3, {"Segment0_Name": "Côte: 1"})


def test_tiff_layouts(tmp_path):
    volume, path = IMAGE.T.copy().astype(np.uint16), tmp_path / "a.tif"
    for plane in volume:
        tifffile.imwrite(path, plane, append=True)
    assert np.array_equal(open_scan(path).load(), volume[None, None])
    hyperstack = np.stack([[volume, volume + 1], [volume + 2, volume + 3], [volume + 4, volume + 5]])
    tifffile.imwrite(path, hyperstack.swapaxes(1, 2), imagej=True)
    assert np.array_equal(open_scan(path).load(), hyperstack)
    for mask in (hyperstack[:, 0], volume[None, :3], volume[None, :1]):
        open_scan(path).save(mask, tmp_path / "b.tif")
        assert np.array_equal(open_scan(tmp_path / "b.tif").load()[:, 0], mask)
