import csv
import json
import math
import re

import nibabel
import numpy as np
import pytest
import SimpleITK
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from monai.metrics import compute_hausdorff_distance, compute_surface_dice
from nnunetv2.evaluation.evaluate_predictions import compute_metrics
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from scipy.ndimage import gaussian_filter
from toys import LPS, REGIONS, cli, heart, save, toy_model

from nnunet_dpu.evaluation.comparison import verdict
from nnunet_dpu.evaluation.metrics import score_masks
from nnunet_dpu.evaluation.statistics import estimates

LABELS = heart()[1]


@pytest.mark.filterwarnings("ignore")
@given(
    st.integers(0, 1000),
    st.lists(st.sampled_from([0.5, 0.83, 1.0, 2.0, 7.5]), min_size=2, max_size=3),
    st.sampled_from([0.0, 1.0, 2.0, 3.3]),
)
def test_surface_metrics_equal_monais(seed, spacing, tolerance):
    rng = np.random.default_rng(seed)
    noise = gaussian_filter(rng.standard_normal((2, *rng.integers(4, 30, len(spacing)))), [0, *[1.5] * len(spacing)])
    masks = noise[0] > 0.05, noise[0] + noise[1] / 2 > 0.05
    assume(masks[0].any() and masks[1].any())
    score = score_masks(*(mask.astype(np.uint8) for mask in masks), spacing, tolerance=tolerance)["1"]
    tensors, options = (
        [torch.tensor(mask)[None, None] for mask in masks],
        {"include_background": True, "spacing": spacing},
    )
    assert score.hd95 == pytest.approx(compute_hausdorff_distance(*tensors, percentile=95, **options).item(), abs=1e-4)
    assert score.nsd == pytest.approx(compute_surface_dice(*tensors, [tolerance], **options).item(), abs=1e-4)


@pytest.fixture
def evaluate(tmp_path):
    def run(pairs):
        for name, pair in pairs.items():
            for folder, labels in zip(("data/truth", "guess"), pair):
                save(tmp_path / folder / f"{name}.nii.gz", *(labels if isinstance(labels, tuple) else [labels]))
        if cli("evaluate", tmp_path / "data/truth", tmp_path / "guess", "-o", tmp_path / "out"):
            return None
        with (tmp_path / "out/cases.csv").open(encoding="utf-8") as file:
            return json.loads((tmp_path / "out/summary.json").read_text()), list(csv.DictReader(file))

    return run


def test_regions_and_ignore_equal_nnunets(evaluate, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/dataset.json").write_text(json.dumps({"labels": REGIONS | {"ignore": 4}}), encoding="utf-8-sig")
    truth = LABELS.copy()
    truth[:18] = 4
    summary, rows = evaluate({"a": (truth, heart(1)[1])})
    regions = [(1, 2, 3), (2, 3), 3]
    stock = compute_metrics(
        str(tmp_path / "data/truth/a.nii.gz"), str(tmp_path / "guess/a.nii.gz"), SimpleITKIO(), regions, 4
    )
    assert list(rows[0])[:5] == ["case", "label", "dice", "iou", "hd95"]
    for row, region in zip(rows, regions, strict=True):
        assert [float(row["dice"]), float(row["iou"])] == pytest.approx(
            [stock["metrics"][region][key] for key in ("Dice", "IoU")]
        )
    assert "directed" in summary["conventions"]["hd95"]


def test_misses_count_and_absences_do_not(evaluate):
    without = LABELS * (LABELS != 1)
    summary, rows = evaluate(
        {
            "absent": (without, without),
            "extra": (without, LABELS),
            "lost": (LABELS, without),
            "same": (LABELS, LABELS.astype(np.float32)),
        }
    )
    first = summary["structures"]["1"]
    assert (first["dice"]["mean"], first["misses"], first["scored"]) == (pytest.approx(1 / 3), 2, 3)
    assert summary["mean"]["dice"]["mean"] == pytest.approx(7 / 9)
    assert rows[0]["dice"] == ""
    assert float(rows[3]["hd95"]) == pytest.approx(math.hypot(60, 51, 40))
    assert float(rows[3]["volume_error"]) == (LABELS == 1).sum() * 18


def test_other_axis_order_is_compared_in_patient_space(evaluate):
    turned = nibabel.Nifti1Image(LABELS, LPS).as_reoriented(np.array([[2, -1], [0, 1], [1, -1]]))
    summary, rows = evaluate({"=1+1": (LABELS, (np.asarray(turned.dataobj), turned.affine))})
    assert summary["mean"]["dice"]["mean"] == 1
    assert rows[0]["case"] == "'=1+1"


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ([LABELS], "no prediction for bad"),
        ([LABELS, LABELS[1:]], "its shape"),
        ([LABELS, (LABELS, LPS * [2, 1, 1, 1])], "its spacing"),
        ([LABELS, (LABELS, LPS + 3 * np.eye(4, k=3))], "shifted by 3"),
        ([LABELS, LABELS / np.float32(2)], "not a label map"),
    ],
)
def test_refusals(evaluate, capsys, tmp_path, pair, message):
    assert evaluate({"good": (LABELS, LABELS), "bad": pair}) is None
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_pictures_are_scored_in_2d_pixels(evaluate, tmp_path):
    square = np.pad(np.ones((10, 10), np.uint8), 6)
    for folder, labels in {"data/truth": square, "guess": np.roll(square, 3, 0)}.items():
        (tmp_path / folder).mkdir(parents=True)
        image = SimpleITK.GetImageFromArray(labels)
        image.SetSpacing((0.3, 0.3))
        SimpleITK.WriteImage(image, tmp_path / folder / "a.png")
    (row,) = evaluate({})[1]
    assert (float(row["hd95"]), float(row["dice"])) == (3, 0.7)


def test_intervals_match_theory_and_pair_the_cases():
    values = np.random.default_rng(0).normal(0.8, 0.1, (400, 1))
    assert np.ptp(estimates(values)[-1]["ci95"]) == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.1)
    assert estimates(values + 0.01, values)[-1]["ci95"] == pytest.approx([0.01, 0.01])


@pytest.mark.parametrize(
    ("interval", "cases", "expected"),
    [
        ([-0.009, 0], 9, "pass"),
        ([-0.02, 0], 9, "inconclusive"),
        ([-0.03, -0.02], 9, "fail"),
        ([0, 0], 2, "inconclusive"),
    ],
)
def test_verdicts(interval, cases, expected):
    assert verdict({"ci95": interval}, 1, cases) == expected


@pytest.mark.parametrize("labelled", [True, False])
def test_report(model, tmp_path, labelled):
    for seed in range(5):
        image, labels = heart(seed)
        save(tmp_path / f"scans/<b>{seed}_0000.nii.gz", image)
        save(tmp_path / f"labels/<b>{seed}.nii.gz", labels)
    page = tmp_path / "report.html"
    options = ["-i", tmp_path / "scans", "-o", page, "--check", *["--labels", tmp_path / "labels"] * labelled]
    assert cli("report", model, toy_model(tmp_path / "<i>.onnx"), *options) == 0
    assert "Good enough" in page.read_text()
    assert cli("report", model, toy_model(tmp_path / "<i>.onnx", shift=5), *options) == 3
    html, facts = page.read_text(), json.loads(page.with_suffix(".json").read_text())
    assert "Not good enough: &lt;i&gt;.onnx" in html
    assert not re.search(r"<b>\d_?: |: <b>|<i>|<script|https?:", html)
    assert html.count("data:image/png") == 3 * (2 + labelled)
    assert facts["measure"] == ("dice" if labelled else "agreement")
    assert facts["models"][1]["dice_difference"]["structures"]["RV"]["mean"] < -0.1
