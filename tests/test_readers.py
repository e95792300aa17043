"""Generated files, read by each of nnU-Net's six readers and by ours. The network's input must be equal."""

import gzip
import json

import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from PIL import Image
from scans import TURNS
from scipy.spatial.transform import Rotation
from toys import PICTURES, make_setup, toy_spec

from nnunet_dpu.runtime.channels import as_model_takes, read_channels
from nnunet_dpu.runtime.preparation import prepare
from nnunet_dpu.scans import open_scan

SPACINGS = [(1.5, 1.5, 8), (1.3, 6, 1.1), (7, 1.4, 1.2), (1.2, 1.7, 2)]
seeds = st.integers(0, 10**6)


def noise(seed, shape, dtype):
    return np.random.default_rng(seed).integers(1, 120 if np.dtype(dtype).itemsize == 1 else 4000, shape).astype(dtype)


def assert_same_input(path, setup, **changes):
    try:
        image, facts = setup.plans.image_reader_writer_class().read_images([str(path)])
    except RuntimeError as error:
        assume("orthonormal" not in str(error))  # We read a sheared affine, and ITK does not.
        raise
    preprocessor = DefaultPreprocessor(False)
    expected = preprocessor.run_case_npy(image, None, facts, setup.plans, setup.configuration, setup.dataset)[0]
    spec = toy_spec(setup, **changes)
    (scan,) = as_model_takes([open_scan(path)], spec)
    (frame,) = read_channels([scan], spec)
    np.testing.assert_allclose(prepare(frame, scan.grid, spec).image, expected, atol=1e-4 * np.abs(expected).max())


def volume_setup(reader, **options):
    """The spacing gives no ties in rounding, and intensities stay as they are, so that any scaling shows."""
    plans = {"image_reader_writer": reader} | options.pop("plans", {})
    return make_setup(
        dimensions=3, spacing=[3.13, 1.37, 1.29], normalization_schemes=["NoNormalization"], plans=plans, **options
    )


def assert_same_volume(path, reader):
    """A reader that keeps the axes as stored is compared as if its training files lay as this one does."""
    setup = volume_setup(reader, plans={"original_median_spacing_after_transp": [2, 1.5, 1.5]})
    if reader.endswith("WithReorient"):
        assert_same_input(path, volume_setup(reader))
    else:
        assert_same_input(path, setup, orientation=open_scan(path).grid.orientation)


@st.composite
def axes(draw):
    """Unit axes and an origin: any storage order, with a slight tilt or any rotation."""
    rng, turn = np.random.default_rng(draw(seeds)), draw(st.sampled_from(TURNS))
    tilt = Rotation.from_rotvec(rng.normal(size=3) * draw(st.sampled_from([0, 0.1, 0.2, 2]))).as_matrix()
    affine = np.eye(4)
    affine[:3] = np.column_stack([tilt[:, turn[:, 0]] * turn[:, 1], rng.normal(0, 50, 3)])
    return affine


@st.composite
def nifti_files(draw, kinds=(nibabel.Nifti1Header,)):
    header = draw(st.sampled_from(kinds))(endianness=draw(st.sampled_from("<>")))
    header.set_data_dtype(draw(st.sampled_from(["u1", "i1", "i2", "u2", "i4", "u4", "i8", "f4", "f8"])))
    header.set_data_shape((7, 6, 5))
    spacing, qform = np.array([*draw(st.sampled_from(SPACINGS)), 1]), draw(axes())
    sform = draw(st.just(qform) | axes()) * spacing * draw(st.sampled_from([1, 1, [1.3, 0.8, 1.1, 1]]))
    sform[:3, 2] += sform[:3, 0] * draw(st.sampled_from([0, 0, 0, 0.03]))
    header.set_qform(qform * spacing, draw(st.integers(0, 2)))
    header.set_sform(sform, draw(st.sampled_from([0, 1, 2, 4])))
    header["pixdim"][1:4] *= draw(st.sampled_from([1, 1, [-1, 1, 1], [1, -1, -1]]))
    header["scl_slope"], header["scl_inter"] = draw(st.sampled_from([(1, 0), (0, 0), (np.nan, np.nan), (-0.3, -7)]))
    header["vox_offset"] = header.single_vox_offset + draw(st.sampled_from([0, 64]))
    voxels = noise(draw(seeds), (7, 6, 5), header.get_data_dtype())
    return header.binaryblock.ljust(int(header["vox_offset"]), b"\0") + voxels.tobytes("F")


@pytest.mark.parametrize("reader", ["SimpleITKIO", "SimpleITKIOWithReorient", "NibabelIO", "NibabelIOWithReorient"])
@settings(max_examples=100)
@given(content=nifti_files())
def test_nifti(tmp_path_factory, reader, content):
    path = tmp_path_factory.getbasetemp() / "generated.nii.gz"
    path.write_bytes(gzip.compress(content))
    assert_same_volume(path, reader)


@given(nifti_files((nibabel.Nifti1Header, nibabel.Nifti2Header)))
def test_our_nifti_header_is_nibabels(tmp_path_factory, content):
    path, target = (tmp_path_factory.getbasetemp() / name for name in ("generated.nii", "mask.nii"))
    path.write_bytes(content)
    scan, image, mask = open_scan(path), nibabel.load(path), noise(0, (1, 5, 6, 7), np.uint16)
    np.testing.assert_allclose(scan.load()[0, 0].T, image.get_fdata(), rtol=1e-6)
    if image.header["sform_code"] or image.header["qform_code"]:
        columns = image.affine[:3, 2::-1]
        np.testing.assert_allclose(scan.grid.direction, columns / np.linalg.norm(columns, axis=0), atol=1e-6)
        np.testing.assert_allclose(scan.grid.origin, image.affine[:3, 3])
    scan.save(mask, target)
    written = nibabel.load(target)
    assert np.array_equal(written.get_fdata(), mask[0].T)
    for form in ("get_qform", "get_sform", "get_best_affine"):
        assert np.array_equal(getattr(written.header, form)(), getattr(image.header, form)())


@pytest.mark.parametrize("reader", ["SimpleITKIO", "SimpleITKIOWithReorient"])
@given(
    seed=seeds,
    affine=axes(),
    spacing=st.sampled_from(SPACINGS),
    ending=st.sampled_from([".nrrd", ".nhdr", ".mha", ".mhd", ".gipl"]),
    dtype=st.sampled_from(["u1", "i2", "u2", "f4", "f8"]),
    compressed=st.booleans(),
)
def test_itk_formats(tmp_path_factory, reader, seed, affine, spacing, ending, dtype, compressed):
    image = SimpleITK.GetImageFromArray(noise(seed, (5, 6, 7), "i2" if ending == ".gipl" else dtype))
    image.SetSpacing(spacing)
    image.SetDirection(affine[:3, :3].ravel())
    SimpleITK.WriteImage(image, path := tmp_path_factory.mktemp("itk") / f"a{ending}", compressed)
    assert_same_volume(path, reader)


@st.composite
def tiff_layouts(draw):
    """A type, and tifffile's options."""
    options = draw(
        st.sampled_from(
            [
                {},
                {"metadata": None},
                {"bigtiff": True},
                {"ome": True},
                {"imagej": True},
                {"imagej": True, "truncate": True},
                {"truncate": True},
            ]
        )
    ) | {"byteorder": draw(st.sampled_from("<>"))}
    if "truncate" not in options:
        options |= draw(st.sampled_from([{}, {"tile": (16, 16)}, {"rowsperstrip": 3}]))
        options["compression"] = draw(st.sampled_from([None, "zlib", "lzw", "zstd", "packbits"]))
    return draw(st.sampled_from(["u1", "u2", "f4"] + ["i2", "u4", "f8"] * ("imagej" not in options))), options


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@settings(max_examples=80)
@given(seeds, tiff_layouts(), st.integers(2, 6), st.booleans())
@example(0, ("u1", {"photometric": "palette", "colormap": noise(0, (3, 256), "u2")}), 5, True)
def test_tiff_stacks(tmp_path_factory, seed, layout, depth, sidecar):
    path = tmp_path_factory.mktemp("tiff") / "a_0000.tif"
    tifffile.imwrite(path, noise(seed, (depth, 20, 19), layout[0]), **layout[1])
    if sidecar:
        path.with_name("a.json").write_text(json.dumps({"spacing": [3, 1.1, 1.2]}))
    assert_same_input(path, volume_setup("Tiff3DIO", plans={"original_median_spacing_after_transp": [1, 1, 1]}))


def picture_setup(channels):
    return make_setup(channels=channels, normalization_schemes=["NoNormalization"] * channels, **PICTURES)


@settings(max_examples=60)
@given(seeds, tiff_layouts(), st.sampled_from([(20, 19), (20, 19, 3), (20, 19, 4), (3, 20, 19)]), st.booleans())
def test_tiff_pictures(tmp_path_factory, seed, layout, shape, as_pages):
    (dtype, options), path = layout, tmp_path_factory.mktemp("tiff") / "a_0000.tif"
    colour = len(shape) == 3 and not (as_pages and shape[0] == 3)
    assume(not (colour and "imagej" in options and (dtype != "u1" or shape[0] == 3)))
    tifffile.imwrite(path, noise(seed, shape, dtype), photometric="rgb" if colour else "minisblack", **options)
    assert_same_input(path, picture_setup(min(shape) if len(shape) == 3 else 1))


@given(
    seeds, st.sampled_from(["1.png", "L.png", "I;16.png", "P.png", "RGB.png", "RGBA.png", "L.bmp", "P.bmp", "RGB.bmp"])
)
def test_pictures(tmp_path_factory, seed, name):
    path, mode = tmp_path_factory.mktemp("picture") / name, name[:-4]
    source = noise(seed, (20, 19), "u2") if mode == "I;16" else noise(seed, (20, 19, 4), "u1")
    picture = Image.fromarray(source)
    (picture.convert("RGB").quantize() if mode == "P" else picture.convert(mode)).save(path)
    assert_same_input(path, picture_setup({"P": 3, "RGB": 3, "RGBA": 4}.get(mode, 1)))
