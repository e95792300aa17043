"""DICOM as hospitals export it. Voxels are compared where that says more than a mask would."""

import copy
import gzip
import shutil
import subprocess
import sys

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid
from pydicom.fileset import FileSet
from scipy.spatial.transform import Rotation
from toys import cli, heart, load, save

from nnunet_dpu.runtime import DPUError, Segmenter
from nnunet_dpu.runtime.cases import find_cases

CINE = np.random.default_rng(0).integers(0, 250, (3, 6, 16, 24)).astype(np.int16)
"""(frame, z, y, x)."""
STACK = CINE[:1]
SAGITTAL, CORONAL = [0, 1, 0, 0, 0, -1], [1, 0, 0, 0, 0, -1]


def dataset(**values):
    tags = pydicom.Dataset()
    tags.update(values)
    return tags


def changed(slices, **values):
    """Copies, as new instances."""
    copies = copy.deepcopy(slices)
    for tags in copies:
        tags.update({"SOPInstanceUID": uid.generate_uid(), **values})
    return copies


def series(voxels, number=1, *, bits=16, trigger=40, **values):
    """A dataset a slice, by frame and then by position."""
    slices = []
    for (frame, z), instance in zip(np.ndindex(voxels.shape[:2]), range(1, 999)):
        tags = dataset(SOPClassUID=uid.MRImageStorage, Modality="MR", ImageType=["ORIGINAL", "PRIMARY", "M"])
        tags.set_pixel_data(np.ascontiguousarray(voxels[frame, z]), "MONOCHROME2", bits)
        tags.PatientName, tags.PatientID, tags.SeriesDescription = "Doe^Jane", "Doe", "Doe cine"
        tags.StudyInstanceUID, tags.StudyID, tags.StudyDate, tags.StudyTime = "1.2", "1", "20200202", "0800"
        tags.SeriesInstanceUID, tags.SeriesNumber, tags.InstanceNumber = f"1.2.{number}", number, instance
        tags.ImageOrientationPatient, tags.ImagePositionPatient = [1, 0, 0, 0, 1, 0], [10, 20, 30 + 8 * z]
        tags.PixelSpacing, tags.SpacingBetweenSlices = [1.25, 1.5], None
        if trigger:
            tags.TriggerTime = trigger * frame
        tags.update(values)
        slices.append(tags)
    return slices


def a_series_a_slice(voxels, first=10, name="sax_b{}".format):
    slices = series(voxels)
    for index, tags in enumerate(slices):
        z = index % voxels.shape[1]
        tags.SeriesNumber, tags.SeriesInstanceUID = first + z, f"1.2.{first + z}"
        tags.SeriesDescription, tags.EchoTime = name(z), 1 + z / 8
    return slices


def enhanced(voxels, kinds=("MAGNITUDE",)):
    """One file, with shuffled frames that each have a scale of their own."""
    tags = series(voxels[:1, :1], trigger=None, SOPClassUID=uid.EnhancedMRImageStorage)[0]
    tags.SharedFunctionalGroupsSequence = [
        dataset(
            PlaneOrientationSequence=[dataset(ImageOrientationPatient=tags.ImageOrientationPatient)],
            PixelMeasuresSequence=[dataset(PixelSpacing=tags.PixelSpacing)],
        )
    ]
    del tags.ImageOrientationPatient, tags.ImagePositionPatient, tags.PixelSpacing
    places = np.random.default_rng(0).permutation(list(np.ndindex(len(kinds), *voxels.shape[:2]))).tolist()
    tags.PerFrameFunctionalGroupsSequence = [
        dataset(
            PlanePositionSequence=[dataset(ImagePositionPatient=[10, 20, 30 + 8 * z])],
            CardiacSynchronizationSequence=[dataset(NominalCardiacTriggerDelayTime=40.0 * frame)],
            PixelValueTransformationSequence=[dataset(RescaleSlope=1, RescaleIntercept=-z)],
            MRImageFrameTypeSequence=[dataset(ComplexImageComponent=kinds[kind])],
        )
        for kind, frame, z in places
    ]
    tags.set_pixel_data(np.stack([voxels[frame, z] + z + kind for kind, frame, z in places]), "MONOCHROME2", 16)
    return tags


def write(folder, slices, ending=".dcm", **options):
    """Under names in no useful order."""
    folder.mkdir(parents=True, exist_ok=True)
    numbers = np.random.default_rng(0).permutation(len(slices)) + len(list(folder.iterdir()))
    files = [folder / f"IM{number}{ending}" for number in numbers]
    for tags, file in zip(slices, files):
        pydicom.dcmwrite(file, tags, **(options or {"enforce_file_format": True}))
    return files


def assert_read(source, **expected):
    found = {case.name: case.open()[0].load()[:, 0] for case in find_cases(source, 1)}
    assert sorted(found) == sorted(expected)
    for name, voxels in expected.items():
        np.testing.assert_array_equal(found[name], voxels)


@pytest.fixture
def scan(tmp_path):
    return tmp_path / "scan"


def test_a_series_gives_the_mask_of_its_nifti(model, scan, tmp_path):
    write(scan, series((heart()[0].T[None] + 100).astype(np.uint16), RescaleSlope=1, RescaleIntercept=-100))
    assert cli("predict", "-m", model, "-i", scan, "-o", tmp_path / "out") == 0
    image = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(scan)))
    SimpleITK.WriteImage(image, tmp_path / "a.nii")
    mask = tmp_path / "out/scan.nii.gz"
    assert np.array_equal(load(mask).T, Segmenter(model).segment_file(tmp_path / "a.nii"))
    np.testing.assert_allclose(nibabel.load(mask).affine, nibabel.load(tmp_path / "a.nii").affine, atol=1e-5)
    assert b"Doe" not in gzip.decompress(mask.read_bytes())


@given(st.tuples(*[st.integers(-180, 180)] * 3), st.sampled_from([-8, -0.625, 1, 3.3]), st.booleans())
def test_geometry_is_gdcms(tmp_path_factory, angles, step, one_uid):
    axes, scan = Rotation.from_euler("xyz", angles, degrees=True).as_matrix(), tmp_path_factory.mktemp("scan")
    slices = series(STACK[:, :4], ImageOrientationPatient=axes[:2].ravel().round(6).tolist())
    for z, tags in enumerate(slices):
        tags.ImagePositionPatient = (axes[2] * step * z + [5, -70, 9]).round(4).tolist()
        tags.SOPInstanceUID = "1.2.3" if one_uid else tags.SOPInstanceUID
    write(scan, slices)
    image = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(scan)))
    (ours,) = find_cases(scan, 1)[0].open()
    np.testing.assert_array_equal(ours.load()[0, 0], SimpleITK.GetArrayFromImage(image))
    corner = ours.grid.origin + ours.grid.direction @ (np.array([3, 15, 23]) * ours.grid.spacing)
    np.testing.assert_allclose(corner * [-1, -1, 1], image.TransformIndexToPhysicalPoint([23, 15, 3]), atol=1e-2)


def test_cine_and_several_series(model, tmp_path):
    frames = np.stack([heart(seed)[0].T for seed in range(3)]).astype(np.int16)
    write(tmp_path / "linked", series(frames[:1], 9) + series(frames, 7))
    (tmp_path / "in/patient").mkdir(parents=True)
    (tmp_path / "in/patient/study").symlink_to(tmp_path / "linked")
    assert cli("predict", "-m", model, "-i", tmp_path / "in", "-o", tmp_path / "out") == 0
    expected = Segmenter(model).segment_file(save(tmp_path / "a.nii", frames.T, np.diag([-1.5, -1.25, 8, 1]))).T
    assert np.array_equal(load(tmp_path / "out/patient_study_series1.nii.gz"), expected)
    assert np.array_equal(load(tmp_path / "out/patient_study_series2.nii.gz"), expected[..., 0])
    header = nibabel.load(tmp_path / "out/patient_study_series1.nii.gz").header
    assert (header.get_zooms()[3], header.get_xyzt_units()[1]) == (pytest.approx(0.04), "sec")


ENCODERS = {
    uid.JPEGLosslessSV1: lambda bits: imagecodecs.jpeg8_encode(bits, lossless=True, predictor=1, bitspersample=12),
    uid.JPEGLossless: lambda bits: imagecodecs.jpeg8_encode(bits, lossless=True, predictor=6, bitspersample=12),
    uid.JPEGExtended12Bit: lambda bits: imagecodecs.jpeg8_encode(bits, level=100, bitspersample=12),
    uid.JPEGBaseline8Bit: lambda bits: imagecodecs.jpeg8_encode(bits, level=100),
    uid.JPEG2000Lossless: lambda bits: imagecodecs.jpeg2k_encode(bits, codecformat="j2k", bitspersample=12),
    uid.HTJ2KLossless: lambda bits: imagecodecs.htj2k_encode(bits, reversible=True),
}
LOSSY = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)


@pytest.mark.parametrize(
    ("syntax", "kind"),
    [
        pytest.param(syntax, kind, id=f"{syntax.keyword}-{kind}")
        for syntax in [*uid.UncompressedTransferSyntaxes, uid.RLELossless, uid.JPEGLSLossless, *ENCODERS]
        for kind in ("plain", "inverted", "signed")[: 2 if syntax in LOSSY else 3]
    ],
)
def test_transfer_syntaxes(scan, syntax, kind):
    bits, dtype = (8, np.uint8) if syntax == uid.JPEGBaseline8Bit else (12, np.uint16)
    voxels = STACK - 100 if kind == "signed" else STACK.astype(dtype)
    slices = series(2**bits - 1 - voxels if kind == "inverted" else voxels, bits=bits)
    for tags in slices:
        patterns = tags.pixel_array.astype(dtype) & (2**bits - 1)  # No sign in the unused bits.
        tags.PhotometricInterpretation = "MONOCHROME1" if kind == "inverted" else "MONOCHROME2"
        if syntax in ENCODERS:
            patterns = tags.pixel_array if syntax in uid.JPEG2000TransferSyntaxes else patterns
            tags.PixelData = pydicom.encaps.encapsulate([ENCODERS[syntax](patterns)])
        elif syntax.is_compressed:
            tags.compress(syntax)
        else:
            tags.PixelData = (patterns if syntax.is_little_endian else patterns.byteswap()).tobytes()
        tags.file_meta.TransferSyntaxUID = syntax
    write(scan, slices)
    np.testing.assert_allclose(find_cases(scan, 1)[0].open()[0].load()[0], voxels, atol=2 * (syntax in LOSSY))


@pytest.mark.parametrize(("implicit", "little"), [(True, True), (False, True), (False, False)])
def test_no_preamble_and_no_extension(scan, implicit, little):
    slices = series(STACK)
    for tags in slices:
        tags.PixelData = tags.PixelData if little else tags.pixel_array.byteswap().tobytes()
        del tags.file_meta
    write(scan, slices, "", implicit_vr=implicit, little_endian=little)
    assert_read(scan, scan=STACK)


@pytest.mark.parametrize(
    ("intercept", "padding"),
    [(0, [("SS", -2000)]), (-1024, [("US", 2**16 - 2000)]), (0, [("SS", -1500), ("SS", -2500)])],
)
def test_padding_is_background(scan, intercept, padding):
    outside = STACK < 30
    slices = series(np.where(outside, np.int16(-2000), STACK), RescaleSlope=1, RescaleIntercept=intercept)
    for tags in slices:
        for key, (kind, value) in zip(("PixelPaddingValue", "PixelPaddingRangeLimit"), padding):
            tags.add_new(key, kind, value)
    write(scan, slices)
    assert_read(scan, scan=np.where(outside, min(30 + intercept, 0), STACK + intercept))


def test_enhanced_files(scan, caplog):
    (file,) = write(scan, [enhanced(CINE, ("MAGNITUDE", "PHASE"))])
    assert_read(scan, scan=CINE)
    assert "phase" in caplog.text
    assert_read(file, IM0=CINE)
    np.testing.assert_allclose(find_cases(scan, 1)[0].volume.seconds, [0, 0.04, 0.08])


@pytest.mark.parametrize("voxels", [STACK, CINE])
@pytest.mark.parametrize("folder", ["", "{}", "{}/files"])
@pytest.mark.parametrize("name", ["sax_b{}".format, "abcdef".__getitem__])
def test_a_series_a_slice(tmp_path, voxels, folder, name):
    for patient, offset in (("a", 0), ("b", 1)):  # With the same UIDs, as some anonymisers leave them.
        for tags in a_series_a_slice(voxels + offset, name=name):
            write(tmp_path / patient / folder.format(tags.SeriesNumber), [tags])
    assert_read(tmp_path, a=voxels, b=voxels + 1)


def test_series_of_one_slice_that_were_taken_again(scan, caplog):
    write(scan, a_series_a_slice(CINE) + a_series_a_slice(CINE[:2] + 1, 20)[2::6] + series(STACK + 2, 30))
    with pytest.raises(DPUError, match=r"\[2, 3\] frames"):
        find_cases(scan, 1)[0].open()
    write(scan, a_series_a_slice(CINE + 1, 40)[2::6])
    assert_read(scan, scan_series1=CINE + (np.arange(6) == 2)[:, None, None], scan_series8=STACK + 2)
    assert "taken again" in caplog.text


def test_series_that_continue_one_another(tmp_path):
    parts = series(STACK)[:3] + series(STACK, 2)[3:]
    write(tmp_path / "joined", parts)
    write(tmp_path / "two_stacks", changed(a_series_a_slice(STACK) + a_series_a_slice(STACK + 1, 20), PatientID="b"))
    write(tmp_path / "first", changed(parts[:3], PatientID="c"))
    write(tmp_path / "second", changed(parts[3:], PatientID="d"))
    assert_read(
        tmp_path,
        joined=STACK,
        two_stacks_series1=STACK,
        two_stacks_series7=STACK + 1,
        first=STACK[:, :3],
        second=STACK[:, 3:],
    )


def test_a_series_in_several_folders(tmp_path):
    slices = series(CINE)
    for name, part in {"split/0": slices[:4], "split/1": slices[3:12], "split/1/more": slices[12:]}.items():
        write(tmp_path / "a" / name, part)
    assert_read(tmp_path / "a", split=CINE)
    for name, part in {"whole": slices, "copy": slices, "key_images": slices[:2]}.items():
        write(tmp_path / "b" / name, part)
    assert_read(tmp_path / "b", whole=CINE, copy=CINE)


@pytest.mark.parametrize(
    ("voxels", "extra", "note"),
    [
        (STACK, lambda slices: slices[:1], "duplicate"),
        (STACK, lambda slices: changed(slices[:1], InstanceNumber=90), "duplicate"),
        (STACK, lambda slices: changed(slices, InstanceNumber=90), "duplicate"),
        (STACK, lambda _: series(STACK + 1, InstanceNumber=0, TriggerTime=7)[2:3], "taken again"),
        (CINE, lambda slices: changed(slices, InstanceNumber=90), "duplicate"),
        (CINE, lambda slices: changed(slices[7:8], InstanceNumber=90), "duplicate"),
        (
            CINE,
            lambda _: (
                series(CINE + 1, trigger=43, InstanceNumber=0)[2::6][1:]
                + series(STACK, TriggerTime=1, InstanceNumber=0)[2:3]
            ),
            "taken again",
        ),
        (CINE, lambda _: series(CINE + 1, ImageType=["ORIGINAL", "PRIMARY", "P", "ND"]), "phase"),
        (STACK, lambda _: series(STACK[:, :1] + 1, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]), "localiser"),
        (STACK, lambda _: series(STACK[:, :1], ImageOrientationPatient=SAGITTAL), "localiser"),
    ],
)
def test_what_does_not_belong_in_a_series_is_named(scan, caplog, voxels, extra, note):
    slices = series(voxels)
    write(scan, slices + extra(slices))
    assert_read(scan, scan=voxels)
    assert note in caplog.text


def test_phase_images_of_ge(scan):
    slices = series(STACK) + series(STACK + 1, InstanceNumber=90)
    for index, tags in enumerate(slices):
        tags.private_block(0x0043, "GEMS_PARM_01", create=True).add_new(0x2F, "SS", index // 6)
    write(scan, slices)
    assert_read(scan, scan=STACK)


@pytest.mark.parametrize("voxels", [STACK, CINE])
def test_echoes_are_never_frames(scan, voxels):
    write(scan, series(voxels + 1, EchoTime=4.8) + series(voxels, EchoTime=2.4))
    assert_read(scan, scan=voxels, scan_echo2=voxels + 1)


def test_frames_that_only_the_clock_tells_apart(scan):
    slices = series(CINE, trigger=None, InstanceNumber=1)
    for index, tags in enumerate(slices):
        tags.AcquisitionTime = ["095958.5", "100000", "100001.5"][index // 6]
    write(scan, slices)
    assert_read(scan, scan=CINE)
    np.testing.assert_allclose(find_cases(scan, 1)[0].volume.seconds, [0, 1.5, 3])


def test_a_study(model, scan, tmp_path, capsys):
    planes = [series(STACK[:, :3], 1, ImageOrientationPatient=plane) for plane in (SAGITTAL, CORONAL)]
    named = series(STACK, 2, SeriesDescription="AAHeart_Scout")
    screenshot = series(STACK[:, :1], 8, SOPClassUID=uid.SecondaryCaptureImageStorage, ImagePositionPatient=None)
    report = series(STACK[:, :1], 9, SOPClassUID=uid.BasicTextSRStorage)
    others = write(scan, [*planes[0], *planes[1], *named, *screenshot, *report])
    write(scan, series(STACK, 5))
    assert cli("predict", "-m", model, "-i", scan, "-o", tmp_path / "out") == 0
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["scan_series3.nii.gz"]
    notes = capsys.readouterr().err
    assert all(file.name in notes for file in others)


def test_naming_a_dicomdir_or_one_file(scan, tmp_path, caplog):
    disc = FileSet()
    for tags in series(STACK):
        disc.add(tags)
    disc.write(tmp_path / "disc")
    assert_read(tmp_path / "disc/DICOMDIR", PT000000_ST000000_SE000000=STACK)
    assert not caplog.text
    file = write(scan, series(STACK))[2]
    assert_read(file, **{file.stem: STACK[:, 2:3]})
    assert "name the folder" in caplog.text


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("gap", "a gap"),
        ("tilt", "tilt of 14"),
        ("frame", "missing"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "M", "MOSAIC"]}, "mosaic"),
        ({"ImagePositionPatient": None}, "lacks ImagePositionPatient"),
        ({"NumberOfFrames": 2}, "frames with no position"),
        ({"PhotometricInterpretation": "PALETTE COLOR"}, "colour"),
        ({"ImageOrientationPatient": [1, 0, 0, 1, 0, 0]}, "scan: "),
        ({"PixelSpacing": [0, 0]}, "scan: "),
        ({"Rows": 60000, "Columns": 60000}, "limits"),
    ],
)
def test_faults_are_named(model, scan, tmp_path, capsys, fault, message):
    slices = series(CINE[:2] if fault == "frame" else STACK, **fault if isinstance(fault, dict) else {})
    if fault in ("gap", "frame"):
        del slices[2]
    elif fault == "tilt":
        for z, tags in enumerate(slices):
            tags.ImagePositionPatient[1] += 2 * z
    write(tmp_path / "in/scan", slices)
    write(tmp_path / "in/sound", series(STACK, 2, PatientID="other"))
    assert cli("predict", "-m", model, "-i", tmp_path / "in", "-o", tmp_path / "out") == 1
    assert message in capsys.readouterr().err
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["sound.nii.gz"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compress", [False, True])
def test_a_last_slice_cut_anywhere_fails_its_series(scan, compress):
    slices = series(STACK[:, :3])
    if compress:
        slices[-1].compress(uid.RLELossless)
    file = write(scan, slices)[-1]
    whole = file.read_bytes()
    for length in range(0, len(whole) - 8, 23):
        file.write_bytes(whole[:length])
        with pytest.raises(DPUError, match=f"{file.name} is truncated"):
            find_cases(scan, 1)[0].open()[0].load()


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_nothing_connects_and_headers_are_read_once(model, scan, tmp_path):
    files, trace = write(scan, series(STACK)), tmp_path / "trace"
    command = [sys.executable, "-m", "nnunet_dpu", "predict", "-m", model, "-i", scan, "-o", tmp_path / "out"]
    subprocess.run(["strace", "-f", "-e", "trace=network,openat", "-o", trace, *command], check=True)
    calls = trace.read_text()
    assert calls.count(str(files[0])) == 2  # For its header, and for its pixels.
    assert not [word for word in ("connect(", "sendto(", "listen(", "/SimpleITK/") if word in calls]


def test_padding_is_background_where_inversion_leaves_no_value_near_zero(scan):
    outside = STACK < 30
    stored = np.where(outside, 2**16 - 1, 255 - STACK.astype(int)).astype(np.uint16)
    write(scan, series(stored, PhotometricInterpretation="MONOCHROME1", PixelPaddingValue=2**16 - 1))
    voxels = find_cases(scan, 1)[0].open()[0].load()[:, 0]
    np.testing.assert_array_equal(voxels - voxels.min(), STACK.clip(30) - 30)


@pytest.mark.parametrize("build", [series, a_series_a_slice])
def test_a_frame_of_reference_a_file(scan, build):
    write(scan, [changed([tags], FrameOfReferenceUID=uid.generate_uid())[0] for tags in build(CINE)])
    assert_read(scan, scan=CINE)


def test_a_study_a_file(scan):
    write(scan, [changed([tags], StudyInstanceUID=uid.generate_uid())[0] for tags in series(CINE)])
    assert_read(scan, scan=CINE)


def test_a_private_class_of_image(scan):
    write(scan, series(STACK, SOPClassUID="2.25.7"))
    assert_read(scan, scan=STACK)


def test_a_series_a_slice_beside_a_whole_stack(scan):
    write(scan, [*series(STACK), *a_series_a_slice(CINE, name="abcdef".__getitem__)])
    assert_read(scan, scan_series1=STACK, scan_series2=CINE)


@pytest.mark.parametrize("difference", [{"EchoTime": 1.3}, {"ImagePositionPatient": [10, 20, 46.05]}])
def test_a_slice_taken_again_may_differ_a_little(scan, difference):
    slices = series(STACK, EchoTime=1.2, SliceThickness=8)
    write(scan, [*slices, *changed(slices[2:3], InstanceNumber=50, **difference)])
    assert_read(scan, scan=STACK)
