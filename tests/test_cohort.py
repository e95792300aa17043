"""`predict --volumes` and `--review`."""

import csv
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation
from scipy.special import softmax
from test_dicom import series, write
from toys import CLASSES, LPS, PICTURES, REGIONS, cli, heart, load, make_setup, save, toy_model, toy_spec

from nnunet_dpu.cohort import assess, page, predict_folder
from nnunet_dpu.cohort.records import RECORDS, Record, Records
from nnunet_dpu.cohort.review import Reviewer
from nnunet_dpu.cohort.signals import Confidence
from nnunet_dpu.errors import DPUError
from nnunet_dpu.evaluation.pages.painting import paint
from nnunet_dpu.evaluation.pages.sections import section_of
from nnunet_dpu.evaluation.segments import pieces_of
from nnunet_dpu.files import write_json
from nnunet_dpu.runtime import Segmenter, volumes
from nnunet_dpu.runtime.findings import Finding
from nnunet_dpu.runtime.preparation import prepare
from nnunet_dpu.scans.grid import Grid, direction_of

ROOT = Path(__file__).parents[1]
VOXEL_ML = 1.5 * 1.5 * 8 / 1000
MASKS = arrays.arrays(np.uint8, arrays.array_shapes(min_dims=3, max_dims=3), elements=st.integers(0, 3))


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def counted(masks, name):
    return pytest.approx([np.count_nonzero(load(masks / f"{name}.nii.gz") == label) * VOXEL_ML for label in (1, 2, 3)])


def listed(masks, name):
    return [float(row["volume_ml"]) for row in rows(masks / "volumes.csv") if row["case"] == name]


@pytest.fixture
def scans(tmp_path):
    for seed, name in enumerate(["a", "b", "sub/c"]):
        save(tmp_path / f"scans/{name}.nii.gz", heart(seed)[0])
    return tmp_path / "scans"


@pytest.fixture
def masks(tmp_path):
    return tmp_path / "masks"


@pytest.fixture
def run(model, scans, masks):
    return lambda *options, model=model, to=masks: cli("predict", "-m", model, "-i", scans, "-o", to, *options)


@given(MASKS, st.integers(1, 9), st.booleans())
def test_runs_count_as_voxels_do(mask, slab, fortran):
    mask, other = np.asfortranarray(mask) if fortran else mask, np.roll(mask, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(volumes, "SLAB_VOXELS", slab)
        patch.setattr("nnunet_dpu.evaluation.segments.SLAB_VOXELS", slab)
        pairs, pieces = volumes.label_counts(4, mask, other), pieces_of(mask)
    assert pairs.tolist() == [[((mask == a) & (other == b)).sum() for b in range(4)] for a in range(4)]
    boxes = {label: box for label, box in enumerate(ndimage.find_objects(mask), 1) if box}
    assert {label: piece.box for label, piece in pieces.items()} == boxes


@pytest.mark.parametrize("labels", [CLASSES, REGIONS])
def test_volumes_are_those_of_evaluate(tmp_path, run, scans, masks, labels):
    oblique = np.eye(4)
    oblique[:3, :3] = Rotation.from_euler("xyz", [30, 20, 10], degrees=True).as_matrix() * [1.2, 1.7, 7]
    save(scans / "cine.nii.gz", np.stack([heart(0)[0], heart(1)[0]], -1), oblique)
    save(scans / "slice.nii.gz", heart()[0][..., :1])
    save(scans / "blank.nii.gz", np.zeros((9, 9, 3), np.int16))
    changes = {"labels": labels, "regions": labels is REGIONS}
    if labels is REGIONS:  # The toy has four heads.
        changes |= {"labels": {"background": 0, "none": [4], **labels}, "head_labels": [4, 1, 2, 3]}
    write_json(tmp_path / "dataset.json", changes)
    assert run("--volumes", "--review", model=toy_model(tmp_path / "m.onnx", changes=changes)) == 0
    assert cli("evaluate", masks, masks, "-o", tmp_path / "scores") == 0
    ours = {
        (f"cine[{r['frame']}]" if r["case"] == "cine" else r["case"], r["label"], r["name"]): float(r["volume_ml"])
        for r in rows(masks / "volumes.csv")
    }
    theirs = {
        (r["case"], r["label"], r["name"]): float(r["predicted_volume"] or 0) / 1000
        for r in rows(tmp_path / "scores/cases.csv")
    }
    assert ours == pytest.approx(theirs, rel=1e-9)
    assert len(ours) == len(rows(masks / "volumes.csv")) and sum(map(bool, ours.values())) >= 18


def test_pictures_get_areas_in_pixels(tmp_path, masks):
    Image.fromarray((heart()[0][..., 0] // 4).astype(np.uint8)).save(tmp_path / "a.png")
    segmenter = Segmenter(toy_model(tmp_path / "m.onnx", **PICTURES))
    predict_folder(segmenter, tmp_path / "a.png", masks, volumes=True, review=True)
    areas = np.bincount(np.ravel(Image.open(masks / "a.png")))[1:]
    assert [row["volume_ml"] for row in rows(masks / "volumes.csv")] == list(map(str, areas))
    assert (masks / "review.html").read_text("utf-8").count("<img") == 2


@pytest.mark.parametrize("format", ["nii.gz", "seg.nrrd", "dicom-seg"])
def test_tables_are_the_same_however_the_masks_came(tmp_path, run, scans, masks, format):
    shutil.rmtree(scans)
    write(scans / "a", series(heart(0)[0].T[None]))
    write(scans / "cine", series(np.stack([heart(1)[0].T, heart(2)[0].T]), 2))
    assert run("--volumes", "--review", to=tmp_path / "whole") == 0
    assert run("--format", format, "-num_parts", 2, "-part_id", 1) == 0
    before = {file: file.stat().st_mtime_ns for file in masks.iterdir()}
    for options in (["--volumes"], ["--review"], []):
        assert run("--format", format, "--skip-finished", *options) == 0
    assert before == {file: file.stat().st_mtime_ns for file in before}
    for name in ("volumes.csv", "review.csv", "review.html"):
        assert (masks / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert len(rows(masks / "volumes.csv")) == 9


def test_known_cases_are_not_touched_and_another_format_doubles_no_row(model, scans, masks):
    segmenter, options = Segmenter(model), {"volumes": True, "review": True, "skip_finished": True}
    assert predict_folder(segmenter, scans, masks, **options).written == ["a", "b", "sub/c"]
    (masks / RECORDS / "b.json").write_text("")  # As after a power cut.
    (masks / RECORDS / "sub/c.json").unlink()  # As after a kill.
    assert predict_folder(segmenter, scans, masks, **options)[:3] == ([], ["b", "sub/c"], {})
    assert predict_folder(segmenter, scans, masks, **options)[:3] == ([], [], {})
    assert len(predict_folder(segmenter, scans, masks, format="seg.nrrd", **options).written) == 3
    assert [len(rows(masks / name)) for name in ("volumes.csv", "review.csv")] == [9, 3]


def test_tables_follow_the_masks(tmp_path, model, run, scans, masks, capsys):
    run("--volumes", "--review")
    first = listed(masks, "a")
    run(model=toy_model(tmp_path / "other.onnx", shift=0.5))
    assert first != listed(masks, "a") == counted(masks, "a")
    save(masks / "a.nii.gz", heart()[1])
    (masks / "sub/c.nii.gz").unlink()
    cli("predict", "-m", model, "-i", scans / "b.nii.gz", "-o", masks)
    assert "such as that of a." in capsys.readouterr().err
    assert [row["case"] for row in rows(masks / "review.csv")] == ["b"]
    run("--skip-finished")
    assert np.array_equal(load(masks / "a.nii.gz"), heart()[1]) and listed(masks, "a") == counted(masks, "a")
    save(masks / "a.nii.gz", heart()[1] * 3)
    assert run("--skip-finished") == 1
    assert "a: Its mask holds the label 9" in capsys.readouterr().err and not listed(masks, "a")


def test_a_failed_case_heads_the_review_while_it_is_in_the_input(run, scans, masks):
    run("--volumes")
    (scans / "b.nii.gz").write_bytes(b"broken")
    assert run("--review", "-num_parts", 2, "-part_id", 1) == 1
    found = [(row["case"], row["score"], row["flags"].split(":")[0]) for row in rows(masks / "review.csv")]
    assert found == [("b", "1.0000", "Failed"), ("a", "", "Not reviewed"), ("sub/c", "", "Not reviewed")]
    assert listed(masks, "a") and not listed(masks, "b")
    (scans / "b.nii.gz").unlink()
    assert run("--skip-finished") == 0
    assert sorted(row["case"] for row in rows(masks / "review.csv") if row["score"]) == ["a", "sub/c"]


def test_a_part_that_is_overtaken_writes_again(tmp_path):
    slow, quick, written = Records(tmp_path), Records(tmp_path), []

    def write_slowly():
        seen = [record.case for record in slow]
        if not written:
            quick.add(Record("b", {}))
            quick.publish(lambda: written.append([record.case for record in quick]))
        written.append(seen)

    slow.add(Record("a", {}))
    slow.publish(write_slowly)
    assert written == [["a", "b"], ["a"], ["a", "b"]]


def test_parts_at_once_need_no_heavy_library(model, scans, masks):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'scipy', 'matplotlib', 'SimpleITK']));"
        "from nnunet_dpu.cli.main import main; sys.exit(main(sys.argv[1:]))"
    )
    save(masks / "a.nii.gz", heart()[1])
    command = [sys.executable, "-c", script, "predict", "-m", model, "-i", scans, "-o", masks, "--skip-finished"]
    parts = [subprocess.Popen([*command, "--volumes", "--review", "-num_parts=3", f"-part_id={i}"]) for i in range(3)]
    assert [part.wait() for part in parts] == [0] * 3
    assert all(listed(masks, name) == counted(masks, name) for name in ("a", "b", "sub/c"))
    assert len(rows(masks / "review.csv")) == 3


def test_names_stay_text_and_the_page_stays_small(tmp_path, run, scans, masks, monkeypatch):
    monkeypatch.setattr(page, "PICTURED", 2)
    monkeypatch.setattr(page, "LISTED", 4)
    noisy = heart()[0] + np.random.default_rng(0).normal(0, 300, (2, *heart()[0].shape))
    for name, voxels in zip(["=1+1", "<i>é,"], noisy):
        save(scans / f"{name}.nii.gz", voxels)
    labels = {"background": 0, "@SUM(1)": 1, "<script>": 2, "LV": 3}
    assert run("--volumes", "--review", model=toy_model(tmp_path / "m.onnx", labels=labels)) == 0
    ranked = rows(masks / "review.csv")
    assert {row["case"] for row in ranked[:2]} == {"'=1+1", "<i>é,"} and "<script>" in ranked[0]["flags"]
    assert [row["score"] for row in ranked] == sorted((row["score"] for row in ranked), reverse=True)
    assert {row["name"] for row in rows(masks / "volumes.csv")} == {"'@SUM(1)", "<script>", "LV"}
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((masks / "review.html").read_text("utf-8"))
    names = [name for name, _ in tags]
    assert (names.count("img"), names.count("tr")) == (4, 3) and not {"i", "script"} & set(names)
    assert all(link.startswith("data:") for _, pairs in tags for key, link in pairs if key in ("src", "href"))
    assert "<i>é," in "".join(texts) and "<script>" in "".join(texts)


def test_python_gives_what_the_command_does(model, run, scans, masks):
    run("--volumes", "--review")
    segmenter, path = Segmenter(model), scans / "a.nii.gz"
    (row,) = (row for row in rows(masks / "review.csv") if row["case"] == "a")
    for found in (
        assess(segmenter, path),
        assess(segmenter, SimpleITK.ReadImage(path)),
        assess(segmenter, load(path).T, spacing=(8, 1.5, 1.5)),
    ):
        assert np.array_equal(found.mask, segmenter.segment_file(path))
        assert [volume.volume_ml for volume in found.volumes] == counted(masks, "a")
        assert (f"{found.score:.4f}", " | ".join(found.flags)) == (row["score"], row["flags"])
    assert assess(segmenter, path, review=False).score is None
    with pytest.raises(DPUError, match="needs a spacing"):
        assess(segmenter, load(path))


def test_confidence_is_a_soft_dice():
    logits = np.random.default_rng(0).normal(size=(4, 50)).astype(np.float32)
    chances, chosen = softmax(logits, 0), logits == logits.max(0)
    confidence = Confidence(toy_spec(make_setup()))
    for part in (logits[:, :20], logits[:, 20:], np.float32([[6], [0], [0], [0]]).repeat(1000, 1)):
        confidence(part)
    assert confidence.dice() == pytest.approx((2 * (chances * chosen).sum(1) / (chances + chosen).sum(1))[1:])
    regions = Confidence(toy_spec(make_setup(labels=REGIONS)))
    regions(np.log(np.float32([[9, 9], [3, 1 / 3], [1e-9, 1e-9]])))
    assert regions.dice() == pytest.approx([1.8 / 1.9, 0.75, 1])


def test_each_signal_raises_the_score_and_says_why():
    spec, grid = toy_spec(make_setup()), Grid((2, 40, 40), (10, 10, 10))
    known = {"cases": 50, "volumes": {"RV": [100, 300], "MYO": [100, 300], "LV": [0, 300]}}
    spec = replace(spec, spacing=[10, 10], trained_on=spec.planned_range() | known)
    prepared = prepare(np.random.default_rng(0).random((1, *grid.shape)), grid, spec)

    def mask(*boxes):
        labels = np.zeros(grid.shape, np.uint8)
        for label, top, height in boxes:
            labels[:, top : top + height, :10] = label
        return labels

    def review(*frames, second=None, findings=()):
        reviewer = Reviewer(spec, grid)
        for frame in frames:
            reviewer.note_pieces(frame)
            other = frame if second is None else second
            reviewer.look_again(frame, prepared, lambda _, mask, other=other: np.copyto(mask, other))
        score, flags, *_ = reviewer.conclude(findings)
        return round(score, 3), flags

    sound, changed = mask((1, 0, 10), (2, 10, 10)), "Changes when the scan is shown smaller:"
    assert review(sound) == (0, [])
    assert review(sound, mask((1, 0, 10)), sound) == (
        0.5,
        ["Frame 1: Missing, though every training case had it: MYO."],
    )
    assert review(mask((1, 0, 10), (2, 10, 30))) == (
        0.167,
        ["Too large or small: MYO (600 mL; 100 to 300 in training)."],
    )
    assert review(sound, second=sound + mask((3, 30, 1))) == (0.333, [f"{changed} LV (100%)."])
    assert review(mask((1, 0, 6), (1, 30, 4), (2, 10, 10)), second=sound) == (
        0.2,
        ["Broken, with this much apart from its largest piece: RV (40%).", f"{changed} RV (40%)."],
    )
    assert review(sound, findings=[Finding("spacing", 4, "Odd.")]) == (0.75, ["Odd."])


def test_pieces_are_told_apart_in_a_mask_far_finer_than_the_model():
    grid = Grid((3, 240, 240), (10, 1, 1))
    spec = replace(toy_spec(make_setup(plans={"transpose_forward": [0, 2, 1]})), spacing=[8, 8], trained_on=None)
    mask, reviewer = np.zeros(grid.shape, np.uint8), Reviewer(spec, grid)
    mask[:, 8:56, :80] = mask[:, 100:116, :80] = 1
    mask[:, range(130, 230), range(130, 230)] = 2
    mask[ndimage.binary_dilation(mask == 2, np.ones((1, 7, 7)))] = 2  # A slanting wall, one voxel of the model thick.
    reviewer.look_again(mask, prepare(np.random.default_rng(0).random((1, *grid.shape)), grid, spec), lambda _, mask: 0)
    assert "Broken, with this much apart from its largest piece: RV (25%)." in reviewer.conclude([]).flags


@pytest.mark.parametrize("orientation", ["RAS", "LPS", "PLI"])
def test_a_picture_lies_alike_however_the_scan_is_stored(orientation):
    image, labels = (voxels.T for voxels in heart())
    grid = Grid(image.shape, (8, 1.5, 2), direction_of("LPS"))
    expected = paint(section_of([labels > 9], grid)._replace(labels=labels[2:3]), image, grid)
    order, flips = {"RAS": ((0, 1, 2), (1, 2)), "LPS": ((0, 1, 2), ()), "PLI": ((0, 2, 1), (0,))}[orientation]
    image, labels = (np.flip(voxels.transpose(order), flips) for voxels in (image, labels))
    grid = Grid(image.shape, tuple(np.take(grid.spacing, order)), direction_of(orientation))
    found = paint(section_of([labels > 9], grid)._replace(labels=labels[2:3]), image, grid)
    assert found[0].size == (360, 230) and np.array_equal(found[0], expected[0])


def test_the_manual_gets_ejection_fractions(model, tmp_path, masks, monkeypatch, capsys):
    save(tmp_path / "cine.nii.gz", np.stack([heart(seed)[0] for seed in range(3)], -1), LPS)
    predict_folder(Segmenter(model), tmp_path / "cine.nii.gz", masks, volumes=True)
    sizes = (load(masks / "cine.nii.gz") == 3).sum((0, 1, 2))
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(import csv.*?)```", (ROOT / "docs/cohorts.md").read_text("utf-8"), re.DOTALL)[1], {})
    assert capsys.readouterr().out == f"cine {1 - sizes.min() / sizes.max():.1%}\n"
