"""Removing islands as nnU-Net does, deciding to, and carrying a model's own decision."""

import os
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.postprocessing.remove_connected_components import remove_all_but_largest_component_from_segmentation
from toys import cli, heart, make_setup, save, toy_model, toy_spec

from nnunet_dpu.errors import DPUError
from nnunet_dpu.evaluation.folders import score_files
from nnunet_dpu.evaluation.structures import Structures
from nnunet_dpu.export.held_out import HeldOut, Masks
from nnunet_dpu.export.postprocessing import own_postprocessing
from nnunet_dpu.files import write_json
from nnunet_dpu.runtime import Segmenter
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.runtime.islands import remove_islands
from nnunet_dpu.trained.dataset import Split
from nnunet_dpu.trained.location import locate


def as_nnunet(mask, steps):
    for labels in steps:
        mask = remove_all_but_largest_component_from_segmentation(mask, labels)
    return mask


@given(
    st.tuples(*[st.integers(1, 12)] * 3),
    st.floats(0.02, 1),
    st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=3, unique=True), min_size=1, max_size=4),
    st.integers(0, 1000),
)
def test_equal_to_nnunet(shape, density, steps, seed):
    rng = np.random.default_rng(seed)
    mask = rng.integers(1, 5, shape, np.uint8) * (rng.random(shape) < density)
    expected = as_nnunet(mask, steps)
    remove_islands(mask, steps)
    assert np.array_equal(mask, expected)


def test_the_model_file_carries_the_step(tmp_path):
    model = toy_model(tmp_path / "m.onnx", changes={"keep_largest": [[1], [2, 3]]})
    scan = heart()[0].T
    plain = Segmenter(model, postprocess=False).segment_array(scan, (8, 1.5, 1.5))
    cleaned = Segmenter(model).segment_array(scan, (8, 1.5, 1.5))
    assert not np.array_equal(cleaned, plain)
    assert np.array_equal(cleaned, as_nnunet(plain, [[1], [2, 3]]))


@pytest.mark.parametrize(("count", "expected"), [(5, [[1], [3]]), (4, [])])
def test_islands_go_where_dice_or_hd95_gains(tmp_path, count, expected):
    truth = np.zeros((100, 40, 8), np.uint8)
    truth[:10, :10], truth[:10, 12:18], truth[30:40, 12:18], truth[:10, 20:30] = 1, 2, 2, 3
    truth[39, 17, 7] = 0  # 2 has two true parts.
    guess = truth.copy()
    guess[90, 5, 4] = 1
    # 3's islands hold a little more that is right than wrong, but the wrong ones are far away.
    guess[8, 20:30], guess[9, 20:26], guess[60:94:2, 25:27, 4] = 0, 0, 3
    files = [
        {f"c{i}": save(tmp_path / f"{kind}{i}.nii", mask) for i in range(count)}
        for kind, mask in zip("tg", (truth, guess))
    ]
    spec = toy_spec(make_setup())
    before = score_files(*files, Structures.from_labels(spec.labels))
    held_out = HeldOut(Split([], [Case(name, []) for name in files[0]], files[0]), spec, tmp_path)
    steps, after = held_out.choose_islands(Masks(files[1], before))
    assert steps == expected
    assert after.scores["c0"]["MYO"] == before["c0"]["MYO"]
    if expected:
        assert after.scores["c0"]["LV"].dice < before["c0"]["LV"].dice
        assert after.scores["c0"]["LV"].hd95 < before["c0"]["LV"].hd95 / 10


def test_a_stock_model_gets_its_own_postprocessing_and_no_pickle_runs(workspace, tmp_path, capsys):
    folder, function = workspace().teacher(), remove_all_but_largest_component_from_segmentation
    assert own_postprocessing(locate(folder)) is None
    (results := folder / "crossval_results_folds_0_1_2_3_4").mkdir()
    options = [{"labels_or_regions": labels} for labels in ([np.int64(1), np.int64(2)], (2, 3), np.int64(3))]
    (results / "postprocessing.pkl").write_bytes(pickle.dumps(([function] * 3, options)))
    assert cli("export", shutil.make_archive(tmp_path / "model", "zip", folder), "-o", tmp_path / "m.onnx") == 0
    assert "only the largest component is kept of 1+2, 2+3, LV" in capsys.readouterr().out
    assert Segmenter(tmp_path / "m.onnx").spec.keep_largest == [[1, 2], [2, 3], [3]]

    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (results / "postprocessing.pkl").write_bytes(pickle.dumps(Maker()))
    with pytest.raises(DPUError, match=r"would run .*mkdir"):
        own_postprocessing(locate(folder))
    assert not (tmp_path / "ran").exists()
    content = {"postprocessing_fns": [function.__name__], "postprocessing_kwargs": [{"labels_or_regions": 2}]}
    write_json(results / "postprocessing.json", content)
    assert own_postprocessing(locate(folder)) == [[2]]
    write_json(results / "postprocessing.json", content | {"postprocessing_fns": ["mine"]})
    with pytest.raises(DPUError, match="cannot reproduce"):
        own_postprocessing(locate(folder))
