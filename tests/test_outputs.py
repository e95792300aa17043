"""Masks in other formats, as slicerio and dcmqi read them, which share no code with the writers."""

import json
import shlex
import subprocess
import sysconfig
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
import slicerio
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scans import IMAGE, names, write_nifti, write_nrrd
from scipy.spatial.transform import Rotation
from test_dicom import a_series_a_slice, dataset, enhanced, series, write
from toys import CLASSES, PICTURES, REGIONS, cli, heart, load, make_setup, save, toy_model, toy_spec

from nnunet_dpu.evaluation.labels import Labels
from nnunet_dpu.evaluation.structures import Structures
from nnunet_dpu.files import read_json, write_json
from nnunet_dpu.runtime import DPUError, Segmenter
from nnunet_dpu.runtime.cases import find_cases
from nnunet_dpu.runtime.outputs import save_mask, written_as
from nnunet_dpu.scans.nifti_header import Header
from nnunet_dpu.scans.palette import colour

pytest_plugins = ["scans"]

ODD = {"background": 0, "=1+1 <b>": 1, 'a\\nb "c"\nd: e:=f': 2, "Ödem 肝 " + "x" * 70: 3}
MANY = {"background": 0} | {f"organ {label}": label for label in range(1, 118)}
CINE = np.stack([heart(seed)[0].T for seed in range(3)]).astype(np.int16)
FORMATS = {"nii.gz": ".nii.gz", "seg.nrrd": ".seg.nrrd", "dicom-seg": ".seg.dcm"}
angles = st.tuples(*[st.integers(-180, 180)] * 3)


def members(labels):
    return {name: np.atleast_1d(value) for name, value in labels.items() if name != "background"}


def random_mask(labels, shape=(1, 6, 15, 21)):
    """With empty slices at an end and inside, and slices that do not fill whole bytes."""
    values = np.unique(np.concatenate([[0], *members(labels).values()]))
    mask = np.random.default_rng(0).choice(values, shape).astype(np.uint8 if values.max() < 255 else np.uint16)
    mask[:, [0, 3]] = 0
    return mask


def saved(source, mask, labels, output):
    spec = toy_spec(make_setup(labels=labels))
    case = written_as(find_cases(source, 1)[0], output)
    save_mask(case, case.open()[0], mask, spec, output)
    return output


def oblique_series(folder, degrees, step, shape=(1, 6, 15, 21)):
    """As GDCM reads it."""
    axes = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    slices = series(np.zeros(shape, np.int16), ImageOrientationPatient=axes[:2].ravel().round(6).tolist())
    for z, tags in enumerate(slices):
        tags.ImagePositionPatient = (axes[2] * step * z + [5, -70, 9]).round(4).tolist()
        tags.FrameOfReferenceUID = "1.2.99"
    write(folder, slices)
    return SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))


def index_to_lps(image):
    axes = image.GetDimension()
    affine = np.eye(4)
    affine[:axes, :axes] = np.reshape(image.GetDirection(), (axes, axes)) * image.GetSpacing()
    affine[:axes, 3] = image.GetOrigin()
    return affine


def by_slicerio(path):
    """Each segment's voxels (z, y, x), the colours, and the affine."""
    content = slicerio.read_segmentation(str(path))
    layers, segments = content["voxels"].reshape(-1, *content["voxels"].shape[-3:]), content["segments"]
    found = {one["name"]: (layers[one["layer"]] == one["labelValue"]).T for one in segments}
    return found, [tuple(round(255 * part) for part in one["color"]) for one in segments], content["ijkToLPS"]


def by_dcmqi(path, onto):
    """Each segment's voxels (z, y, x) at the places of the image `onto`, and the colours."""
    folder = path.with_name(path.name + ".dcmqi")
    folder.mkdir()
    program = Path(sysconfig.get_path("scripts"), "segimage2itkimage")
    command = [program, "--inputDICOM", path, "--outputDirectory", folder, "--mergeSegments", "-p", "x"]
    subprocess.run(command, check=True, capture_output=True)
    found, colours = {}, {}
    for number, layer in enumerate(json.loads((folder / "x-meta.json").read_bytes())["segmentAttributes"], 1):
        image = SimpleITK.ReadImage(folder / f"x-{number}.nrrd")
        corner = onto.TransformPhysicalPointToContinuousIndex(image.TransformIndexToPhysicalPoint(image.GetSize()))
        np.testing.assert_allclose(corner, np.round(corner), atol=0.01)
        voxels = SimpleITK.GetArrayFromImage(
            SimpleITK.Resample(image, onto, interpolator=SimpleITK.sitkNearestNeighbor)
        )
        for one in layer:
            found[one["SegmentLabel"]] = voxels == one["labelID"]
            colours[one["SegmentLabel"]] = one["recommendedDisplayRGBValue"]
    return found, colours


def assert_segments(found, mask, labels):
    assert found.keys() == members(labels).keys()
    for name, values in members(labels).items():
        np.testing.assert_array_equal(found[name], np.isin(mask, values), name)


@settings(max_examples=12)
@given(angles, st.tuples(*[st.sampled_from([-8, -0.7, 1.25, 3])] * 3), st.sampled_from([CLASSES, REGIONS, MANY]))
def test_slicerio_finds_the_mask_where_itk_finds_the_scan(tmp_path_factory, degrees, steps, labels):
    folder, mask = tmp_path_factory.mktemp("a"), random_mask(labels)
    affine = nibabel.affines.from_matvec(
        Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * steps, [4, -9, 70]
    )
    scan = save(folder / "a.nii", mask[0].T, affine)
    found, colours, place = by_slicerio(saved(scan, mask, labels, folder / "a.seg.nrrd"))
    assert_segments(found, mask[0], labels)
    assert colours == [colour(label) for label in range(1, len(labels))]
    np.testing.assert_allclose(place, index_to_lps(SimpleITK.ReadImage(scan)), atol=2e-3)


@settings(max_examples=8)
@given(angles, st.sampled_from([-8, -0.625, 1, 3.3]), st.sampled_from([CLASSES, REGIONS]))
def test_dcmqi_finds_the_mask_where_gdcm_finds_the_scan(tmp_path_factory, degrees, step, labels):
    folder, mask = tmp_path_factory.mktemp("a"), random_mask(labels)
    image = oblique_series(folder / "scan", degrees, step)
    found, colours = by_dcmqi(saved(folder / "scan", mask, labels, folder / "a.seg.dcm"), image)
    assert_segments(found, mask[0], labels)
    np.testing.assert_allclose([colours[name] for name in members(labels)], [*map(colour, (1, 2, 3))], atol=2)


@pytest.mark.parametrize("labels", [MANY, {"background": 0, "late": 300, "early": 2}], ids=["many", "sparse"])
def test_many_or_large_labels(tmp_path, labels):
    image, mask = oblique_series(tmp_path / "scan", (10, 20, 30), 2), random_mask(labels)
    assert_segments(by_dcmqi(saved(tmp_path / "scan", mask, labels, tmp_path / "a.seg.dcm"), image)[0], mask[0], labels)
    assert_segments(by_slicerio(saved(tmp_path / "scan", mask, labels, tmp_path / "a.seg.nrrd"))[0], mask[0], labels)


@pytest.mark.parametrize("slices", [[], [2]], ids=["empty", "one slice of one structure"])
def test_absent_structures_keep_their_segments(tmp_path, slices):
    image, mask = oblique_series(tmp_path / "scan", (0, 0, 0), 8), np.zeros((1, 6, 15, 21), np.uint8)
    mask[0, slices, 4:9] = 2
    assert_segments(by_slicerio(saved(tmp_path / "scan", mask, CLASSES, tmp_path / "a.seg.nrrd"))[0], mask[0], CLASSES)
    path = saved(tmp_path / "scan", mask, CLASSES, tmp_path / "a.seg.dcm")
    assert_segments(by_dcmqi(path, image)[0], mask[0], CLASSES)
    assert pydicom.dcmread(path).NumberOfFrames <= 3


def test_odd_names_stay_text(tmp_path):
    image, mask = oblique_series(tmp_path / "scan", (0, 0, 0), 8), random_mask(ODD)
    nrrd, dicom = (saved(tmp_path / "scan", mask, ODD, tmp_path / f"a.seg.{end}") for end in ("nrrd", "dcm"))
    header = SimpleITK.ReadImage(nrrd)  # Slicer reads it through ITK. slicerio drops all but ASCII.
    assert [header.GetMetaData(f"Segment{index}_Name") for index in range(3)] == list(members(ODD))
    assert list(by_dcmqi(dicom, image)[0]) == ["=1+1 <b>", 'a nb "c" d: e:=f', "Ödem 肝 " + "x" * 54]
    for path in (nrrd, dicom):
        labels = Labels(path, Structures.from_labels(ODD))
        assert list(labels.read(labels.grid)[0]) == list(members(ODD))


@given(angles, st.tuples(*[st.sampled_from([-8, -0.7, 1.25, 3])] * 3), st.sampled_from([5, 40000]))
def test_a_new_nifti_header_is_read_back_by_nibabel(degrees, steps, width):
    affine = nibabel.affines.from_matvec(
        Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * steps, [4, -9, 70]
    )
    block = Header.of((width, 1, 2), affine).for_mask(np.zeros((1, 2, 1, width), np.uint8))
    header = (nibabel.Nifti1Header if width == 5 else nibabel.Nifti2Header)(block[:-4])
    assert header.get_data_shape() == (width, 1, 2) and header.get_xyzt_units() == ("mm", "unknown")
    np.testing.assert_allclose(header.get_sform(), affine, atol=1e-5)
    np.testing.assert_allclose(header.get_qform(), affine, atol=1e-2)


def test_masks_lie_where_itk_puts_an_ambiguous_scan(predict, model, tmp_path):
    write_nifti(tmp_path / "in/unplaced.nii", IMAGE, sform_code=0, qform_code=0)
    write_nifti(tmp_path / "in/two_forms.nii", IMAGE, qform_code=1, qoffset_x=25)
    write_nrrd(tmp_path / "in/cm.nrrd", IMAGE, 'space units: "cm" "cm" "cm"', scale=0.1)
    assert predict("--format", "seg.nrrd") == 0
    for scan in (tmp_path / "in").iterdir():
        found, _, place = by_slicerio(tmp_path / f"out/{scan.stem}.seg.nrrd")
        np.testing.assert_allclose(place, index_to_lps(SimpleITK.ReadImage(scan)), atol=1e-5, err_msg=scan.name)
        assert_segments(found, Segmenter(model).segment_file(scan), CLASSES)


def test_other_formats_as_nifti(predict, model, expected, tmp_path):
    write_nrrd(tmp_path / "in/cm.nrrd", IMAGE, 'space units: "cm" "cm" "cm"', scale=0.1)
    write_nrrd(tmp_path / "in/cine.seq.nrrd", np.stack([IMAGE, IMAGE]))
    write_nifti(tmp_path / "in/plain.nii", IMAGE)
    assert predict("--format", "nii.gz") == 0
    assert names(tmp_path / "out") == ["cine.seq.nii.gz", "cm.nii.gz", "plain.nii.gz"]
    assert nibabel.load(tmp_path / "out/cine.seq.nii.gz").shape == (*IMAGE.shape, 2)
    np.testing.assert_array_equal(load(tmp_path / "out/plain.nii.gz"), expected)
    np.testing.assert_array_equal(
        load(tmp_path / "out/cm.nii.gz").T, Segmenter(model).segment_file(tmp_path / "in/cm.nrrd")
    )
    np.testing.assert_allclose(
        nibabel.load(tmp_path / "out/cm.nii.gz").affine[:3],
        [[-1.5, 0, 0, -1], [0, -1.5, 0, 0], [0, 0, 8, 0]],
        atol=1e-6,
    )


def test_a_picture(predict, tmp_path):
    Image.fromarray((IMAGE[..., 2].T / IMAGE.max() * 255).clip(0).astype(np.uint8)).save(tmp_path / "in/a.png")
    model, place = toy_model(tmp_path / "m.onnx", **PICTURES), index_to_lps(SimpleITK.ReadImage(tmp_path / "in/a.png"))
    mask = Segmenter(model).segment_file(tmp_path / "in/a.png", tmp_path / "a.nii.gz")
    np.testing.assert_array_equal(load(tmp_path / "a.nii.gz").T, mask)
    np.testing.assert_allclose(index_to_lps(SimpleITK.ReadImage(tmp_path / "a.nii.gz")), place)
    assert predict("--format", "seg.nrrd", model=model) == 0
    found, _, affine = by_slicerio(tmp_path / "out/a.seg.nrrd")
    assert_segments(found, mask[None], CLASSES)
    np.testing.assert_allclose(affine, place)


def as_files(voxels):
    """An enhanced file for each slice, as Siemens writes a cine."""
    files = [enhanced(voxels[:, z : z + 1]) for z in range(voxels.shape[1])]
    for z, tags in enumerate(files):
        for groups in tags.PerFrameFunctionalGroupsSequence:
            groups.PlanePositionSequence[0].ImagePositionPatient = [10, 20, 30 + 8 * z]
    return files


@pytest.mark.parametrize("build", [series, a_series_a_slice, lambda voxels: [enhanced(voxels)], as_files])
def test_each_frame_of_a_cine_refers_to_its_own_images(predict, model, tmp_path, build):
    images = {}
    for tags in map(pydicom.dcmread, write(tmp_path / "in/a", build(CINE))):
        for number, groups in enumerate(tags.get("PerFrameFunctionalGroupsSequence", []), 1):
            time = groups.CardiacSynchronizationSequence[0].NominalCardiacTriggerDelayTime
            images[tags.SOPInstanceUID, number] = tags, groups.PlanePositionSequence[0].ImagePositionPatient, time
        if "TriggerTime" in tags:
            images[tags.SOPInstanceUID, None] = tags, tags.ImagePositionPatient, tags.TriggerTime
    assert predict("--format", "dicom-seg") == 0
    assert names(tmp_path / "out") == [f"a.frame00{frame}.seg.dcm" for frame in range(3)]
    mask = Segmenter(model).segment_file(tmp_path / "in/a", tmp_path / "a.nii.gz")
    files, onto = sorted((tmp_path / "out").iterdir()), SimpleITK.ReadImage(tmp_path / "a.nii.gz")[..., 0]
    assert len({pydicom.dcmread(file).SeriesInstanceUID for file in files}) == 1
    for frame, file in enumerate(files):
        seg, used = pydicom.dcmread(file), set()
        assert (seg.PatientName, seg.PatientID, seg.StudyInstanceUID, seg.StudyDate) == (
            "Doe^Jane",
            "Doe",
            "1.2",
            "20200202",
        )
        for groups in seg.PerFrameFunctionalGroupsSequence:
            (source,) = groups.DerivationImageSequence[0].SourceImageSequence
            tags, position, time = images[source.ReferencedSOPInstanceUID, source.get("ReferencedFrameNumber")]
            assert (position, time) == (groups.PlanePositionSequence[0].ImagePositionPatient, 40 * frame)
            assert source.ReferencedSOPClassUID == tags.SOPClassUID and source.SpatialLocationsPreserved == "YES"
            used.add((tags.SeriesInstanceUID, tags.SOPInstanceUID))
        assert used == {
            (item.SeriesInstanceUID, one.ReferencedSOPInstanceUID)
            for item in seg.ReferencedSeriesSequence
            for one in item.ReferencedInstanceSequence
        }
    assert_segments(by_dcmqi(files[2], onto)[0], mask[2], CLASSES)


@pytest.mark.filterwarnings("ignore:Invalid value")
@pytest.mark.parametrize("labels", [CLASSES, ODD], ids=["ascii", "other names"])
def test_the_patient_is_copied_as_it_is(tmp_path, labels):
    patient = {"PatientName": "Müller^Jörg", "PatientSex": "U", "PatientBirthDate": "ANON", "StudyDescription": "Größe"}
    tags = {
        "SpecificCharacterSet": "ISO_IR 100",
        "FrameOfReferenceUID": "1.2.99",
        "SOPClassUID": "1.3.46.670589.11.0.0.12.1",
    }
    tags["ProcedureCodeSequence"] = [dataset(CodeMeaning="Schädel")]
    write(tmp_path / "scan", series(np.zeros((1, 6, 15, 21), np.int16), **patient, **tags))
    seg = pydicom.dcmread(saved(tmp_path / "scan", random_mask(labels), labels, tmp_path / "a.seg.dcm"))
    assert {key: seg.get(key) for key in patient} == patient and seg.FrameOfReferenceUID == "1.2.99"
    assert seg.ProcedureCodeSequence[0].CodeMeaning == "Schädel"
    for name in ("a.seg.nrrd", "a.nii"):
        assert b"ller" not in saved(tmp_path / "scan", random_mask(labels), labels, tmp_path / name).read_bytes()


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"StudyInstanceUID": ""}, "no StudyInstanceUID"),
        ({"SeriesInstanceUID": ""}, "no SeriesInstanceUID"),
    ],
)
def test_a_scan_that_cannot_be_referred_to_fails_alone(predict, tmp_path, capsys, tags, message):
    write(tmp_path / "in/a", series(CINE[:1], **tags))
    write(tmp_path / "in/b", series(CINE[:1], PatientID="b"))
    assert predict("--format", "dicom-seg") == 1
    assert message in capsys.readouterr().err and names(tmp_path / "out") == ["b.seg.dcm"]


@pytest.mark.parametrize(("implicit", "little"), [(True, True), (False, False)])
def test_old_transfer_syntaxes_with_no_preamble(tmp_path, implicit, little):
    slices = series(np.zeros((1, 6, 15, 21), np.int16), ProcedureCodeSequence=[dataset(CodeMeaning="Head")])
    for tags in slices:
        del tags.file_meta
    write(tmp_path / "scan", slices, implicit_vr=implicit, little_endian=little)
    seg = pydicom.dcmread(saved(tmp_path / "scan", random_mask(CLASSES), CLASSES, tmp_path / "a.seg.dcm"))
    assert (seg.PatientID, seg.ProcedureCodeSequence[0].CodeMeaning, seg.Rows) == ("Doe", "Head", 15)


def test_dicom_seg_of_other_input_is_refused_before_any_work(predict, model, tmp_path, capsys):
    write(tmp_path / "in/a", series(CINE[:1]))
    scan = write_nifti(tmp_path / "in/b.nii", IMAGE)
    assert predict("--format", "dicom-seg") == 1
    assert "b.nii is not DICOM" in capsys.readouterr().err and not (tmp_path / "out").exists()
    with pytest.raises(DPUError, match="is not DICOM"):
        Segmenter(model).segment_file(scan, tmp_path / "b.seg.dcm")


@pytest.mark.parametrize("labels", [CLASSES, REGIONS], ids=["classes", "regions"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_finished_and_evaluated(predict, model, tmp_path, capsys, name, labels):
    if labels is REGIONS:
        model = toy_model(tmp_path / "m.onnx", changes={"labels": REGIONS})
    for case, voxels in {"cine": CINE, "stack": CINE[:1], "blank": CINE[:1] * 0}.items():
        write(tmp_path / "in" / case, series(voxels, StudyInstanceUID=f"1.{len(case)}", PatientID=case))
    assert predict(model=model, output="reference") == 0
    write_json(tmp_path / "reference/dataset.json", {"labels": labels})
    assert predict("--format", name, "--skip-finished", model=model) == 0
    min((tmp_path / "out").glob("cine*")).unlink()
    assert predict("--format", name, "--skip-finished", model=model) == 0
    assert "Wrote 1 of 1" in capsys.readouterr().out
    for reference in ("reference", "out"):
        options = ["-o", tmp_path / "scores", "--dataset-json", tmp_path / "reference/dataset.json"]
        assert cli("evaluate", tmp_path / reference, tmp_path / "out", *options) == 0
        summary = read_json(tmp_path / "scores/summary.json")
        assert (summary["cases"], summary["mean"]["dice"]["mean"], summary["mean"]["hd95"]["mean"]) == (5, 1, 0)
        assert summary["left_out"] == {"references": [], "predictions": []}


def test_frames_of_an_earlier_run_do_not_linger(predict, tmp_path):
    for frames in (3, 2, 1):
        write_nifti(tmp_path / "in/a.nii", CINE[:frames].T)
        assert predict("--format", "seg.nrrd") == 0
        assert len(names(tmp_path / "out")) == frames
    write_nifti(tmp_path / "in/a.frame000.nii", IMAGE)
    assert predict("--format", "seg.nrrd") == 1


@pytest.mark.parametrize(("name", "other"), [("seg.nrrd", "a.seg.nrrd"), ("nii.gz", "a.nii.gz")])
def test_a_file_beside_the_scan_is_not_replaced(predict, tmp_path, capsys, name, other):
    write_nrrd(tmp_path / "in/a.nrrd", IMAGE)
    (tmp_path / "in" / other).write_bytes(b"drawn by hand")
    assert predict("--format", name, source="in/a.nrrd", output="in") == 1
    assert "would replace" in capsys.readouterr().err and (tmp_path / "in" / other).read_bytes() == b"drawn by hand"


def test_segmentations_among_scans_are_left_out(predict, tmp_path, capsys):
    write_nifti(tmp_path / "in/a.nii", IMAGE)
    assert predict("--format", "seg.nrrd", source="in/a.nii", output="in") == 0
    assert predict() == 0
    assert names(tmp_path / "out") == ["a.nii"] and "but a segmentation" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (REGIONS, ["heart without left", "left without pool", "pool"]),
        (ODD | {"ignore": 4}, ["=1+1 <b>", "a\\nb 'c' d: e:=f", "Ödem 肝 " + "x" * 70]),
    ],
)
def test_itk_snap_labels(tmp_path, labels, expected):
    model = toy_model(tmp_path / "m.onnx", labels=labels)
    assert cli("info", model, "--itk-snap", tmp_path / "labels.txt") == 0
    rows = [shlex.split(line) for line in (tmp_path / "labels.txt").read_text("utf-8").splitlines() if line[0] != "#"]
    assert rows[1:] == [[str(n), *map(str, colour(n)), "1", "1", "1", name] for n, name in enumerate(expected, 1)]
    assert cli("info", model, "--itk-snap", model) == 1


@pytest.mark.parametrize(("unit", "scale"), [("mm", 1), ("\\u00B5m", 1000), ("micron", 1000)])
def test_imagejs_calibration_counts_for_a_model_with_a_spacing(model, expected, tmp_path, unit, scale):
    calibration = {
        "resolution": [1 / (1.5 * scale)] * 2,
        "metadata": {"axes": "ZYX", "spacing": 8 * scale, "unit": unit},
    }
    tifffile.imwrite(tmp_path / "a.tif", IMAGE.T.astype(np.float32), imagej=True, **calibration)
    np.testing.assert_array_equal(Segmenter(model).segment_file(tmp_path / "a.tif", tmp_path / "a.nii.gz").T, expected)
    np.testing.assert_allclose(nibabel.load(tmp_path / "a.nii.gz").header.get_zooms(), [1.5, 1.5, 8], rtol=1e-5)
    unspaced = toy_spec(make_setup(plans={"original_median_spacing_after_transp": [1, 1, 1]}))
    assert find_cases(tmp_path / "a.tif", 1)[0].open(unspaced)[0].grid.spacing is None
