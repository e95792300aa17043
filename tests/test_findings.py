"""Scans that are unlike training are named, and ordinary ones are not."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from toys import LPS, cli, heart, make_setup, read, save, toy_model, toy_spec

from nnunet_dpu.errors import DPUError
from nnunet_dpu.export.survey import training_range
from nnunet_dpu.runtime import Segmenter
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.runtime.findings import geometry_findings, intensity_findings, mask_findings
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.scans.grid import Grid
from nnunet_dpu.scans.scan import scan_from_array
from nnunet_dpu.trained.dataset import Split

EXAMPLE = Path(__file__).parents[1] / "examples/acdc/model.onnx"
STORED = Path(__file__).with_name("stored") / "v1/model.onnx"


def surveyed(folder, spec, offset=0):
    pairs = {f"c{seed}": heart(seed) for seed in range(3)}
    cases = [
        Case(name, [save(folder / f"{name}.nii", image.astype(int) + np.float32(offset))])
        for name, (image, _) in pairs.items()
    ]
    labels = {name: save(folder / f"{name}_labels.nii", labels) for name, (_, labels) in pairs.items()}
    return replace(spec, trained_on=training_range(spec, Split(cases, [], labels), None))


def test_format_1_is_migrated():
    spec = Segmenter(STORED).spec
    assert (spec.reorients, spec.keep_largest, spec.trained_on["cases"]) == (False, [], 0)
    assert spec.trained_on["spacing"] == [[8, 8], [1.5, 1.5], [1.5, 1.5]]
    with pytest.raises(DPUError, match=r"spacing of about 8 × 1\.5 × 1\.5 mm.*not in millimetres"):
        geometry_findings(Grid((5, 34, 40), (800, 150, 150)), spec)
    assert ModelSpec.from_json(spec.to_json(), "model") == spec
    old = {key: value for key, value in vars(spec).items() if key not in ("reorients", "trained_on", "keep_largest")}
    for reader, reorients in {"nibabel": True, "itk": False}.items():
        text = json.dumps(old | {"version": 1, "reader": reader, "orientation": "RAS"})
        assert ModelSpec.from_json(text, "model").reorients == reorients


def test_the_range_comes_from_scans_or_else_the_fingerprint(tmp_path):
    spec = toy_spec(make_setup())
    known = surveyed(tmp_path, spec).trained_on
    assert known["extent"] == [[40, 40], [51, 51], [60, 60]]
    volumes = [(heart(seed)[1] == 3).sum() * 8 * 1.5 * 1.5 / 1000 for seed in range(3)]
    assert known["volumes"]["LV"] == pytest.approx([min(volumes), max(volumes)], rel=1e-4)
    fingerprint = {"spacings": [[5, 1, 2], [8, 1, 3]], "shapes_after_crop": [[10, 20, 30], [1, 40, 30]]}
    known = training_range(replace(spec, transpose=[0, 2, 1]), Split(), fingerprint)
    assert (known["spacing"], known["extent"]) == ([[5, 5], [2, 3], [1, 1]], [[50, 50], [60, 90], [20, 40]])


@pytest.mark.parametrize(
    ("spacing", "problem"),
    [
        ((1, 0.156, 0.156), "not in millimetres"),
        ((100, 15.6, 15.6), "not in millimetres"),
        ((10, 200, 200), "not in millimetres"),
        ((1.56, 1.56, 10), "wrong order: 10 × 1.56 × 1.56 would fit"),
    ],
)
def test_an_impossible_spacing_fails_before_the_voxels_are_read(spacing, problem):
    scan = replace(scan_from_array(np.empty((10, 256, 216)), spacing), load=None)
    with pytest.raises(DPUError, match=f"spacing of 5–10 × 0.703–1.92 × 0.703–1.92 mm.*{problem}"):
        Segmenter(EXAMPLE).segment_scans([scan])


def test_what_is_only_stored_or_sampled_differently_is_not_named(tmp_path):
    spec = surveyed(tmp_path, toy_spec(make_setup()))
    for shape, spacing in [
        ((40, 34, 5), (1.5, 1.5, 8)),
        ((1, 34, 40), (999, 1.5, 1.5)),
        ((5, 340, 400), (8, 0.15, 0.15)),
    ]:
        assert not geometry_findings(Grid(shape, spacing), spec)
    assert not intensity_findings(heart(7)[0].T[None] * 1e-3, spec)
    assert [finding.kind for finding in geometry_findings(Grid((5, 34, 400), (8, 1.5, 1.5)), spec)] == ["extent"]


def test_intensities_that_are_not_hounsfield_units_are_named(tmp_path):
    spec = surveyed(tmp_path, toy_spec(make_setup(normalization_schemes=["CTNormalization"])), -1000)
    scan = heart(7)[0].T[None] - 1000.0
    assert not intensity_findings(scan, spec)
    for wrong in (scan + 1000, scan / 1000):
        assert [finding.kind for finding in intensity_findings(wrong, spec)] == ["intensity"]


def test_noise_is_named_unless_training_had_it(tmp_path):
    spec, noise = surveyed(tmp_path, toy_spec(make_setup())), np.random.default_rng(0).normal(size=(1, 5, 34, 40))
    assert [finding.kind for finding in intensity_findings(noise, spec)] == ["noise"]
    spec.trained_on["intensity"] = [{"correlation": [0.05, 0.9]}]
    assert not intensity_findings(noise, spec)


def test_blank_slices_are_named_only_between_others(model, caplog):
    segmenter, scan = Segmenter(model), np.pad(heart()[0].T, [(2, 2), (60, 60), (60, 60)])
    scan[4] = 0
    scan[4, 71, 71] = 500  # Between the sampled voxels.
    scan[0, 70:74, 70:74] = 500  # A speck, as is left beside a body that was cut out.
    segmenter.segment_array(scan, (8, 1.5, 1.5))
    assert "gap" not in caplog.text
    scan[3:5] = 7
    segmenter.segment_array(scan, (8, 1.5, 1.5))
    assert "a gap: 2 blank slices, from slice 4" in caplog.text


def test_a_slightly_wrong_order_is_named():
    fingerprint = {"spacings": [[2.5, 3.9, 3.9]] * 20, "shapes_after_crop": [[128] * 3] * 20}
    spec = toy_spec(make_setup(dimensions=3, plans={"original_median_spacing_after_transp": [2.5, 3.9, 3.9]}))
    spec = replace(spec, trained_on=training_range(spec, Split(), fingerprint))
    assert "wrong order: 2.5 × 3.9 × 3.9" in geometry_findings(Grid((128,) * 3, (3.9, 3.9, 2.5)), spec)[0].message
    assert not geometry_findings(Grid((128,) * 3, (3.9, 3.9, 3.9)), spec)


def test_an_empty_mask_is_named_unless_training_had_one(tmp_path):
    spec, grid = surveyed(tmp_path, toy_spec(make_setup())), Grid((5, 34, 40), (8, 1.5, 1.5))
    mask = np.zeros((1, *grid.shape), np.uint8)
    assert "is empty" in mask_findings(mask, grid, spec)[0].message
    assert not mask_findings(mask, grid, replace(spec, trained_on=spec.trained_on | {"foreground": [0, 9]}))
    mask[0, 0, 0, 0] = 1
    assert "nearly empty" in mask_findings(mask, grid, spec)[0].message
    assert not mask_findings(heart(7)[1].T[None], grid, spec)


def test_the_command_names_and_fails_cases_one_by_one(tmp_path, capsys):
    model = toy_model(
        tmp_path / "m.onnx", changes={"trained_on": surveyed(tmp_path, toy_spec(make_setup())).trained_on}
    )
    for name, affine in {"fine": LPS, "lost": np.eye(4), "metres": LPS * [1e3, 1e3, 1e3, 1]}.items():
        save(tmp_path / "in" / f"{name}.nii.gz", heart(7)[0], affine)
    assert cli("predict", "-m", model, "-i", tmp_path / "in", "-o", tmp_path / "out") == 1
    said = capsys.readouterr().err
    assert "lost: Its " in said
    assert "a spacing of 1 × 1 × 1 mm and an extent of 5 × 34 × 40 mm" in said
    assert "fine" not in said
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["fine.nii.gz", "lost.nii.gz"]


def test_the_example_model_names_what_it_cannot_handle(real_data, caplog):
    segmenter, scan = Segmenter(EXAMPLE), read(real_data / "raw/Dataset027_ACDC/imagesTs/patient002_ED_0000.nii.gz")
    segmenter.segment_array(scan, (10, 1.37, 1.37))
    assert not caplog.records
    segmenter.segment_array(scan, (1, 1, 1))
    segmenter.segment_array(np.random.default_rng(0).normal(size=scan.shape), (10, 1.37, 1.37))
    assert [record.finding.kind for record in caplog.records] == ["spacing", "noise", "empty"]
