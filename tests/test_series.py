"""Choosing among the series of a DICOM study."""

import numpy as np
import pytest
from scans import IMAGE, names, write_nifti
from test_dicom import STACK, a_series_a_slice, changed, series, write

from nnunet_dpu.runtime import DPUError, Segmenter
from nnunet_dpu.runtime.cases import find_cases

pytest_plugins = ["scans"]

STUDY = {1: "sax scout", 3: "T1", 4: "T1 post 3D", 7: "cine_SAX", 9: "gapped"}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("in") / "study"
    for number, description in STUDY.items():
        slices = series(STACK + number, number, SeriesDescription=description)
        write(folder, slices[:2] + slices[3:] if number == 9 else slices)
    return folder


@pytest.mark.parametrize(
    ("wanted", "numbers"),
    [
        (["3"], [3]),
        (["007", "4"], [4, 7]),
        (["t1"], [3]),
        (["POST"], [4]),
        ([" Cine sax "], [7]),
        (["sax"], [7]),
        (["1"], [1]),
        (["scout"], [1]),
        (["sax_scout", "T1"], [1, 3]),
    ],
)
def test_by_number_or_description(study, caplog, wanted, numbers):
    cases = find_cases(study, 1, series=wanted)
    assert [case.name for case in cases] == [f"study_series{list(STUDY).index(number) + 1}" for number in numbers]
    for case, number in zip(cases, numbers):
        np.testing.assert_array_equal(case.open()[0].load()[:, 0], STACK + number)
    assert not caplog.text


def test_no_match_lists_the_series(study, predict, tmp_path, capsys):
    assert predict("--series", "flair", source=study) == 1
    assert "1 'sax scout', 3 'T1', 4 'T1 post 3D', 7 'cine_SAX', 9 'gapped'" in capsys.readouterr().err
    assert predict("--series", "", source=study) == 1
    assert not (tmp_path / "out").exists()


def test_a_cohort(predict, tmp_path, capsys):
    for patient, descriptions in {"a": ["T2", "T1"], "b": ["ax T1 mprage", "T2"], "c": ["T2"]}.items():
        for number, description in enumerate(descriptions, 1):
            write(tmp_path / "in" / patient, series(STACK, number, PatientID=patient, SeriesDescription=description))
    write_nifti(tmp_path / "in/d.nii", IMAGE)
    assert predict("--series", "t1") == 0
    assert names(tmp_path / "out") == ["a_series2.nii.gz", "b_series1.nii.gz"]
    notes = capsys.readouterr().err
    assert "in/c: a study whose series are only 1 'T2'" in notes and "d.nii: not DICOM" in notes


def test_one_series_of_a_joined_stack_chooses_it_all(tmp_path):
    write(tmp_path, a_series_a_slice(STACK))
    (case,) = find_cases(tmp_path, 1, series=["12"])
    np.testing.assert_array_equal(case.open()[0].load()[:, 0], STACK)


def test_a_localiser_inside_the_chosen_series_stays_out(tmp_path):
    slices = series(STACK)
    write(tmp_path, slices + changed(slices[:1], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]))
    assert [len(case.files) for case in find_cases(tmp_path, 1, series=["1"])] == [len(slices)]


def test_python(model, study):
    segmenter = Segmenter(model)
    with pytest.raises(DPUError, match="choose with `series` among 3 'T1', 4 'T1 post 3D'"):
        segmenter.segment_file(study)
    mask = segmenter.segment_array(STACK[0] + 7, (8, 1.25, 1.5))
    for name in (7, "cine"):
        np.testing.assert_array_equal(segmenter.segment_file(study, series=name), mask)
    with pytest.raises(DPUError, match="gap"):
        segmenter.segment_file(study, series=9)
