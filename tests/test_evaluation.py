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

from nnunet_dpu.evaluation.comparison import judge
from nnunet_dpu.evaluation.metrics import Score, score_masks
from nnunet_dpu.evaluation.statistics import estimates, paired_gain, summarise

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


def scored(dice, name="scan{}"):
    rows = np.reshape(dice, (len(dice), -1))
    return {
        name.format(index): {f"organ{n}": Score(value, *[0] * 7) for n, value in enumerate(row) if not np.isnan(value)}
        for index, row in enumerate(rows)
    }


def test_the_frames_of_a_cine_are_drawn_together():
    dice = np.random.default_rng(0).normal(0.8, 0.1, 6)
    cines = {name: found for frame in range(25) for name, found in scored(dice, f"scan{{}}[{frame}]").items()}
    once, repeated = (summarise(scores, ["organ0"]) for scores in (scored(dice), cines))
    assert (repeated["cases"], repeated["scans"]) == (150, 6)
    assert repeated["mean"]["dice"]["ci95"] == pytest.approx(once["mean"]["dice"]["ci95"])
    perfect = dict.fromkeys(cines, scored([1.0])["scan0"])
    difference = judge(cines, perfect, ["organ0"], 5)["dice_difference"]["mean"]
    assert np.add(difference["ci95"], 1) == pytest.approx(once["mean"]["dice"]["ci95"])
    assert summarise(scored(dice, "cine[{}]"), ["organ0"])["mean"]["dice"]["ci95"] is None


@pytest.mark.parametrize(
    ("dice", "expected", "reason"),
    [
        ([[0.96, 0.97]] * 5, "pass", "3.5 points at most"),
        ([[1, 1]] * 4, "inconclusive", "needs 5 scans"),
        ([[np.nan]] * 9, "inconclusive", "Got 0"),
        ([0.93, 0.97] * 4, "inconclusive", "both sides"),
        ([0.91, 0.92] * 4, "fail", "loses 8.5 points (95%"),
        ([0.91, 0.92], "inconclusive", "Got 2"),
        ([[0.4, 0, 0.26]], "fail", "loses 78.0 points on 1 scan, over 10 beyond the tolerance. organ1 loses 100.0"),
        ([[0.88, *[1] * 99]] * 5, "fail", "organ0 loses 12.0"),
        ([[0, *[1] * 99], *[[np.nan, *[1] * 99]] * 8], "inconclusive", "organ0 loses 100.0 points on 1 scan"),
    ],
)
def test_verdicts(dice, expected, reason):
    names = [f"organ{n}" for n in range(np.size(dice[0]))]
    found = judge(scored(dice), scored(np.array(dice) * 0 + 1), names, 5)
    assert found["verdict"] == expected
    assert reason in found["reason"]


def test_an_invented_structure_fails():
    baseline, model = (scored([[last, *[1] * 199]] * 5) for last in (np.nan, 0))
    found = judge(model, baseline, [f"organ{n}" for n in range(200)], 1)
    assert (found["verdict"], found["reason"][:18]) == ("fail", "organ0 loses 100.0")


@pytest.mark.parametrize("labelled", [True, False])
def test_report(model, tmp_path, capsys, labelled):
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
    assert html.count("data:image/jpeg") == 3 * (2 + labelled)
    assert "RV loses" in facts["models"][1]["reason"]
    assert all(facts["models"][1]["reason"] in text for text in (html, capsys.readouterr().out))
    assert facts["measure"] == ("dice" if labelled else "agreement")
    assert facts["models"][1]["dice_difference"]["structures"]["RV"]["mean"] < -0.1


def test_a_paired_gain_averages_seeds_and_draws_patients_whole():
    def run(*gains):
        return {"case_dice": {f"{i // 2}_{i % 2}": [0.5 + gain, None] for i, gain in enumerate(gains)}}

    runs, baselines = [run(0.2, 0, 0.2, 0, 0.2, 0), run(0.4, 0, 0.4, 0, 0.4, 0)], [run(*[0] * 6)]
    by_patient, by_case = paired_gain(runs, baselines, lambda case: case[0]), paired_gain(runs, baselines)
    assert [by_patient["mean"], *by_patient["ci95"], by_case["mean"]] == pytest.approx([0.15] * 4)
    assert by_case["ci95"][0] < 0.1 < 0.2 < by_case["ci95"][1]
