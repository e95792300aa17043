import gzip

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from toys import cli, heart, load, save

from nnunet_dpu.runtime import Segmenter

IMAGE = heart()[0]


def write_series(folder, frames, *, number=1, tilt=0.0, ending=".dcm", compress=False, one_uid=False):
    """Files are named and numbered in a shuffled order. Returns them by frame, then by slice."""
    folder.mkdir(parents=True, exist_ok=True)
    series, files = pydicom.uid.generate_uid(), []
    shuffled = iter(np.random.default_rng(0).permutation(99))
    for time, frame in enumerate(frames):
        for z, pixels in enumerate(frame.T):
            tags = pydicom.Dataset()
            tags.set_pixel_data((pixels + 100).astype(np.uint16), "MONOCHROME2", 16)
            tags.SOPClassUID, tags.SeriesInstanceUID, tags.SeriesNumber = pydicom.uid.MRImageStorage, series, number
            tags.PatientName, tags.SeriesDescription, tags.Modality = "Doe^Jane", "Doe cine", "MR"
            tags.ImageOrientationPatient, tags.ImagePositionPatient = (
                [1, 0, 0, 0, 1, 0],
                [10, 20 + tilt * z, 30 + 8 * z],
            )
            tags.PixelSpacing, tags.RescaleSlope, tags.RescaleIntercept = [1.25, 1.5], 1, -100
            tags.TriggerTime, tags.InstanceNumber = 40 * time, int(next(shuffled))
            if compress:
                tags.compress(pydicom.uid.RLELossless)
            if one_uid:
                tags.SOPInstanceUID = "1.2.3"
            files.append(folder / f"{number}-{tags.InstanceNumber}{ending}")
            tags.save_as(files[-1], enforce_file_format=True)
    return files


@pytest.mark.parametrize("options", [{}, {"ending": ""}, {"compress": True}, {"one_uid": True}])
def test_a_series_gives_the_mask_of_its_nifti(model, tmp_path, options):
    write_series(tmp_path / "scan", [IMAGE], **options)
    assert cli("predict", "-m", model, "-i", tmp_path / "scan", "-o", tmp_path / "out") == 0
    image = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path / "scan")))
    SimpleITK.WriteImage(image, tmp_path / "a.nii")
    mask = tmp_path / "out/scan.nii.gz"
    assert np.array_equal(load(mask).T, Segmenter(model).segment_file(tmp_path / "a.nii"))
    np.testing.assert_allclose(nibabel.load(mask).affine, nibabel.load(tmp_path / "a.nii").affine, atol=1e-5)
    assert b"Doe" not in gzip.decompress(mask.read_bytes())


def test_cine_and_several_series(model, tmp_path):
    frames = [heart(seed)[0] for seed in range(3)]
    write_series(tmp_path / "linked", frames, number=7)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/study").symlink_to(tmp_path / "linked")
    write_series(tmp_path / "in/study", frames[:1], number=9)
    assert cli("predict", "-m", model, "-i", tmp_path / "in", "-o", tmp_path / "out") == 0
    expected = (
        Segmenter(model).segment_file(save(tmp_path / "a.nii", np.stack(frames, -1), np.diag([-1.5, -1.25, 8, 1]))).T
    )
    assert np.array_equal(load(tmp_path / "out/study_series1.nii.gz"), expected)
    assert np.array_equal(load(tmp_path / "out/study_series2.nii.gz"), expected[..., 0])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("gap", "a gap"),
        ("tilt", "tilt of 14"),
        ("frame", "missing"),
        (0, "truncated"),
        (200, "truncated"),
        (620, "truncated"),
        (2000, "truncated"),
    ],
)
def test_faults_are_named(model, tmp_path, capsys, fault, message):
    files = write_series(tmp_path / "scan", [IMAGE] * (2 if fault == "frame" else 1), tilt=2 * (fault == "tilt"))
    if fault in ("gap", "frame"):
        files[2].unlink()
    elif fault != "tilt":
        files[-1].write_bytes(files[-1].read_bytes()[:fault])
    assert cli("predict", "-m", model, "-i", tmp_path / "scan", "-o", tmp_path / "out") == 1
    assert message in capsys.readouterr().err
    assert not list((tmp_path / "out").iterdir())
