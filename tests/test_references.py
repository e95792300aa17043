"""The forms that reference labels come in."""

import json
import re

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import CLASSES, LPS, REGIONS, cli, heart, save

from nnunet_dpu.evaluation.folders import score_files
from nnunet_dpu.evaluation.structures import Structures

LABELS, OTHER = heart()[1], heart(1)[1]
ORGANS = {name: value == LABELS for name, value in CLASSES.items() if value}
OBLIQUE = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.3, 0.2, 0.1) @ LPS[:3, :3], [7, -20, 3])


def slicer(path, layers, affine=LPS, *, crop=True, old=False):
    """Each layer is a list of (name, mask), which get the values 1, 2 and so on."""
    voxels = np.array([sum(n * mask for n, (_, mask) in enumerate(layer, 1)) for layer in layers], np.uint8)
    filled = np.nonzero(voxels.any(0) if crop else np.ones(voxels.shape[1:]))
    box = [slice(axis.min(), axis.max() + 1) if len(axis) else slice(0, 1) for axis in filled]
    voxels, extra = voxels[:, *box], len(layers) > 1
    vectors = [*affine[:3, :3].T, nibabel.affines.apply_affine(affine, [part.start for part in box])]
    *axes, origin = (f"({-x},{-y},{z})" for x, y, z in vectors)
    lines = ["NRRD0004", "type: uchar", f"dimension: {3 + extra}", "space: left-posterior-superior", "encoding: raw"]
    lines += [f"sizes: {' '.join(map(str, voxels.shape[not extra :]))}", f"space origin: {origin}"]
    lines += [f"space directions: {'none ' * extra}{' '.join(axes)}", f"kinds:{' list' * extra}{' domain' * 3}"]
    segments = [(name, at, n) for at, layer in enumerate(layers) for n, (name, _) in enumerate(layer, 1)]
    for index, (name, at, n) in enumerate(segments):
        fields = {"Name": name} | ({} if old else {"Layer": at, "LabelValue": n})
        lines += [f"Segment{index}_{key}:={value}" for key, value in fields.items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("\n".join([*lines, "", ""]).encode() + voxels.tobytes("F"))
    return path


def separate(folder, masks):
    for name, mask in masks.items():
        save(folder / f"{name}.nii.gz", mask.astype(np.uint8))
    return folder


def scores(reference, prediction, labels=CLASSES):
    return score_files({"a": reference}, {"a": prediction}, Structures.from_labels(labels))["a"]


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        assert found[name] == pytest.approx(expected[name], rel=1e-5)


@given(
    st.permutations(list(ORGANS)),
    st.permutations(range(3)),
    st.lists(st.sampled_from([1, -1]), min_size=3, max_size=3),
    st.sampled_from(["shared", "layers", "old"]),
)
def test_slicers_segments_score_as_the_label_map_does(tmp_path_factory, names, order, flips, form):
    folder = tmp_path_factory.mktemp("slicer")
    turned = nibabel.Nifti1Image(LABELS, OBLIQUE).as_reoriented(np.column_stack([order, flips]))
    segments = [(name.lower(), np.asarray(turned.dataobj) == CLASSES[name]) for name in names]
    layers = [segments] if form == "shared" else [[segment] for segment in segments]
    file, guess = slicer(folder / "a.seg.nrrd", layers, turned.affine, old=form == "old"), folder / "guess.nii"
    assert_same(scores(file, save(guess, OTHER, OBLIQUE)), scores(save(folder / "a.nii", LABELS, OBLIQUE), guess))


@pytest.mark.parametrize("form", ["layers", "files", "unnamed"])
def test_overlapping_regions(tmp_path, form):
    masks = {name: np.isin(LABELS, members) for name, members in REGIONS.items() if members}
    if form == "files":
        reference = separate(tmp_path / "a", masks)
    else:
        unnamed = [[(f"Segment_{value}", value == LABELS) for value in (1, 2, 3)]]
        reference = slicer(tmp_path / "a.nrrd", [[item] for item in masks.items()] if form == "layers" else unnamed)
    guess = save(tmp_path / "guess.nii", OTHER)
    assert_same(scores(reference, guess, REGIONS), scores(save(tmp_path / "a.nii", LABELS), guess, REGIONS))


def test_both_sides_cropped_and_one_empty(tmp_path):
    truth = slicer(tmp_path / "a.seg.nrrd", [ORGANS.items()])
    guess = slicer(tmp_path / "b.seg.nrrd", [[(name, CLASSES[name] == OTHER) for name in ("LV", "RV", "MYO")]])
    whole = save(tmp_path / "b.nii", OTHER)
    assert_same(scores(truth, guess), scores(save(tmp_path / "a.nii", LABELS), whole))
    empty = slicer(tmp_path / "c.seg.nrrd", [[("LV", LABELS < 0)]], np.eye(4))
    assert [score.miss for other in (whole, guess) for score in scores(empty, other).values()] == [True] * 6


@pytest.fixture
def evaluate(tmp_path, capsys):
    def run(labels=CLASSES):
        if labels:
            (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
        failed = cli("evaluate", tmp_path / "truth", tmp_path / "guess", "-o", tmp_path / "out")
        return None if failed else json.loads((tmp_path / "out/summary.json").read_text()), capsys.readouterr().err

    return run


def test_a_tree_of_every_form_names_what_it_leaves_out(evaluate, tmp_path):
    truth, guess = tmp_path / "truth", tmp_path / "guess"
    for name in ("a", "b", "c/ct", "d/scan", "sub-01/anat/cine", "sub-02/anat/cine", "spare"):
        save(guess / f"{name}.nii.gz", LABELS)
    slicer(truth / "a.seg.nrrd", [[*reversed(ORGANS.items()), ("notes", LABELS < 0)]])
    separate(truth / "b", ORGANS | {"aorta": LABELS == 0})
    separate(truth / "c/segmentations", ORGANS)
    save(truth / "c/ct.nii.gz", heart()[0])
    separate(truth / "d", ORGANS)
    for folder in (truth / "e", guess / "e/segmentations"):
        separate(folder, ORGANS)
    for name in ("sub-01", "sub-02"):
        save(truth / name / "anat/cine.nii", LABELS)
    (truth / "f.dcm").touch()
    (truth / "loop").symlink_to(truth)
    summary, warnings = evaluate()
    assert (summary["cases"], summary["mean"]["dice"]["mean"], summary["mean"]["scored"]) == (7, 1, 21)
    assert summary["left_out"] == {"references": ["f.dcm", "c/ct.nii.gz"], "predictions": ["spare.nii.gz"]}
    assert all(name in warnings for name in ("f.dcm", "c/ct.nii.gz", "spare.nii.gz", "aorta, notes"))
    (guess / "sub-02/anat/cine.nii.gz").rename(guess / "sub-02/anat/other.nii.gz")
    summary, error = evaluate()
    assert summary is None
    assert "no prediction for sub-02/anat/cine" in error


@pytest.mark.parametrize(
    ("write", "labels", "message"),
    [
        (lambda a: slicer(a.with_suffix(".nrrd"), [ORGANS.items()]), None, "--dataset-json"),
        (lambda a: separate(a, ORGANS), None, "a dataset.json must have its name"),
        (lambda a: separate(a, {"RV": ORGANS["RV"], "wall": ORGANS["MYO"]}), CLASSES, "no MYO, LV, but has wall"),
        (lambda a: separate(a, {"RV": LABELS}), CLASSES, "holds 3 labels"),
        (lambda a: slicer(a.with_suffix(".nrrd"), [ORGANS.items()], LPS + 0.7 * np.eye(4, k=3)), CLASSES, "shifted"),
        (lambda a: slicer(a.with_suffix(".nrrd"), [ORGANS.items()], LPS + 45 * np.eye(4, k=3)), CLASSES, "outside"),
        (lambda a: slicer(a.with_suffix(".nrrd"), [ORGANS.items()], LPS * [2, 1, 1, 1]), CLASSES, "spacing"),
    ],
)
def test_refusals(evaluate, tmp_path, write, labels, message):
    save(tmp_path / "guess/a.nii.gz", LABELS)
    write(tmp_path / "truth/a")
    summary, error = evaluate(labels)
    assert summary is None
    assert message in error


def test_report_takes_every_form(model, tmp_path, capsys):
    for name in ("sub-01/anat/a", "b", "c/ct"):
        save(tmp_path / f"scans/{name}.nii.gz", heart()[0])
    for name in ("sub-01/anat/a", "spare"):
        save(tmp_path / f"labels/{name}.nii.gz", LABELS)
    slicer(tmp_path / "labels/b.seg.nrrd", [[item] for item in reversed(ORGANS.items())])
    separate(tmp_path / "labels/c/segmentations", ORGANS)
    options = ["-i", tmp_path / "scans", "--labels", tmp_path / "labels", "-o", tmp_path / "report.html"]
    assert cli("report", model, model, *options) == 0
    assert "spare.nii.gz" in capsys.readouterr().err
    dice = json.loads((tmp_path / "report.json").read_text())["models"][1]["case_dice"]
    assert dice["sub-01/anat/a"] == dice["b"] == dice["c/ct"] > 0
    pictures = re.findall(r'src="(data:image[^"]+)" alt="Reference', (tmp_path / "report.html").read_text())
    assert pictures == pictures[:1] * 3
