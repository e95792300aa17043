"""Orientation, spacing and units."""

import nibabel
import numpy as np
import pytest
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st
from scans import IMAGE, TURNS, write_nifti, write_nrrd
from scipy.spatial.transform import Rotation
from toys import LPS, load, read, save, toy_model

from nnunet_dpu.runtime import DPUError, Segmenter
from nnunet_dpu.scans import open_scan
from nnunet_dpu.scans.grid import Grid, direction_of

pytest_plugins = ["scans"]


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


@pytest.mark.parametrize("pixdim", [(1, 1, 1), (0, 0, 0), (-1.5, -1.5, 8)])
def test_the_sform_counts_where_pixdim_is_unset(predict, tmp_path, expected, capsys, pixdim):
    path = write_nifti(tmp_path / "in/a.nii", IMAGE, pixdim=[1, *pixdim, 1, 1, 1, 1])
    assert open_scan(path).grid.spacing == (8, 1.5, 1.5)
    assert predict() == 0
    assert not capsys.readouterr().err
    assert np.array_equal(load(tmp_path / "out/a.nii"), expected)
    assert open_scan(tmp_path / "out/a.nii").grid.spacing == (8, 1.5, 1.5)


def test_two_spacings_are_named(predict, tmp_path, expected, capsys):
    write_nifti(tmp_path / "in/a.nii", IMAGE, LPS * [2, 2, 1, 1], pixdim=[1, 1.5, 1.5, 8, 1, 1, 1, 1])
    assert predict() == 0
    assert capsys.readouterr().err.count("a.nii: Its pixdim is [1.5, 1.5, 8.0], but its sform") == 1
    assert np.array_equal(load(tmp_path / "out/a.nii"), expected)


@pytest.mark.parametrize("mirrored", [False, True])
def test_what_simpleitk_writes_for_two_forms_is_on_the_same_grid(tmp_path, mirrored):
    image, sform = nibabel.Nifti1Image(IMAGE, LPS), LPS.copy()
    sform[0] = [1.5, 0, 0, -1.5 * (len(IMAGE) - 1)] if mirrored else [-1.5, 0, 0, 11]
    image.set_qform(LPS, "scanner")
    image.set_sform(sform, "aligned")
    nibabel.save(image, tmp_path / "a.nii")
    rewritten = SimpleITK.ReadImage(tmp_path / "a.nii")
    SimpleITK.WriteImage(rewritten, tmp_path / "b.nii")
    rewritten.SetOrigin((0, 30, 0))
    SimpleITK.WriteImage(rewritten, tmp_path / "c.nii")
    a, b, c = (open_scan(tmp_path / f"{name}.nii").grid for name in "abc")
    assert np.array_equal(a.turn_onto(b)(IMAGE.T), IMAGE.T)
    assert np.array_equal(b.turn_onto(a)(IMAGE.T), IMAGE.T)
    with pytest.raises(DPUError, match=r"shifted by .* qform and sform"):
        a.turn_onto(c)


@pytest.mark.parametrize(("unit", "scale"), [("cm", 0.1), ("microns", 1000), ("µm", 1000), ("m", 0.001), ("mm", 1)])
def test_nrrd_units(predict, tmp_path, expected, unit, scale):
    path = write_nrrd(tmp_path / "in/a.nrrd", IMAGE, "space units:" + f' "{unit}"' * 3, scale=scale)
    assert predict() == 0
    assert np.array_equal(read(tmp_path / "out/a.nrrd").T, expected)
    for file in (path, tmp_path / "out/a.nrrd"):
        np.testing.assert_allclose(open_scan(file).grid.spacing, (8, 1.5, 1.5))
        np.testing.assert_allclose(open_scan(file).grid.origin, (-1, 0, 0))
        np.testing.assert_allclose(SimpleITK.ReadImage(file).GetSpacing(), np.array([1.5, 1.5, 8]) * scale)


def test_plans_in_the_unit_of_the_file(model, tmp_path):
    """nnU-Net ignores a NRRD's unit, so a model trained on microns has plans in microns."""
    plain = Segmenter(model).segment_file(write_nrrd(tmp_path / "a.nrrd", IMAGE))
    microns = write_nrrd(tmp_path / "b.nrrd", IMAGE, 'space units: "um" "um" "um"')
    assert np.array_equal(Segmenter(model).segment_file(microns), plain)
    with pytest.raises(DPUError, match="units are ell"):
        open_scan(write_nrrd(tmp_path / "c.nrrd", IMAGE, 'space units: "ell" "ell" "ell"'))
