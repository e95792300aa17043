"""From training to `nnunet-dpu predict`, beside nnU-Net's own predictor."""

from functools import partial, update_wrapper
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from nnunetv2.inference.sliding_window_prediction import compute_gaussian
from torch.utils.flop_counter import FlopCounterMode
from toys import CLASSES, PICTURES, REGIONS, cli, make_setup, read, stock_predictor, toy_spec

from nnunet_dpu.errors import DPUError
from nnunet_dpu.evaluation.metrics import Score
from nnunet_dpu.export import held_out
from nnunet_dpu.export.graph import Ensemble, affordable_patch, check_against_torch, cost
from nnunet_dpu.runtime import Segmenter
from nnunet_dpu.trained.description import describe
from nnunet_dpu.trained.location import locate
from nnunet_dpu.trained.model import TrainedModel

CONFIGURATIONS = {
    "2d": ("DPUMAVKD", 0, {}),
    "3d_fullres, anisotropic": ("DPUFastMAVKD", 0, {"dimensions": 3}),
    "3d_lowres, CT, transposed": (
        "DPUFastMAVKD",
        0,
        {
            "dimensions": 3,
            "name": "3d_lowres",
            "spacing": [9, 2, 2],
            "normalization_schemes": ["CTNormalization"],
            "plans": {"transpose_forward": [0, 2, 1], "transpose_backward": [0, 2, 1]},
        },
    ),
    "channels, masked, regions, ignore": (
        "DPUFastMAVKD",
        0,
        {"channels": 2, "use_mask_for_norm": [True, False], "labels": REGIONS | {"ignore": 4}},
    ),
    "fold all, ignore, ResEnc": ("DPUFastMAVKD", "all", {"labels": CLASSES | {"ignore": 4}, "residual": True}),
    "RGB PNG": ("DPUFastMAVKD", 0, PICTURES | {"channels": 3, "normalization_schemes": ["RGBTo01Normalization"] * 3}),
} | {
    name: (name, 0, {"patch_size": [48, 48]})
    for name in ("DPUNetA", "PocketUNet", "MobileNetV1", "MobileNetV2", "ESPNet")
}


def assert_matches_stock(space, folder, folds, *options):
    model, stock, ours = (space.root / name for name in ("model.onnx", "stock", "ours"))
    assert cli("export", folder, "-o", model, "--precision", "fp32") == 0
    assert (
        cli(
            "predict",
            "-m",
            model,
            "-i",
            space.raw / "imagesTr",
            "-o",
            ours,
            "--probabilities",
            "--keep-islands",
            "--mirror",
            *options,
        )
        == 0
    )
    stock.mkdir()
    case = space.cases[0]
    with pytest.MonkeyPatch.context() as patch:  # nnU-Net's fp16 window weights underflow in the corners.
        patch.setattr(torch, "half", torch.float32)
        gaussian = update_wrapper(partial(compute_gaussian, dtype=torch.float32), compute_gaussian, ["cache_clear"])
        patch.setattr("nnunetv2.inference.predict_from_raw_data.compute_gaussian", gaussian)
        predictor = stock_predictor(folder, folds, mirror=True)
        predictor.predict_from_files_sequential([list(map(str, case.files))], str(stock), True)
    found, expected = (np.load(side / f"{case.name}.npz")["probabilities"] for side in (ours, stock))
    assert np.ptp(expected[0]) > 0.05  # A constant answer would match whatever the pipeline did.
    assert np.abs(found - expected).max() < 1e-3
    found, expected = (read(side / f"{case.name}{case.ending}") for side in (ours, stock))
    assert len(np.unique(expected)) > 1
    assert (found == expected).mean() > 0.999
    return model


@pytest.mark.parametrize(("trainer", "fold", "options"), CONFIGURATIONS.values(), ids=CONFIGURATIONS)
def test_students(workspace, trainer, fold, options):
    space = workspace(**options)
    teacher = space.teacher(fold)
    # The teacher is untrained, so it gets little weight.
    student = space.train(
        trainer, fold, epochs=1, iterations_per_epoch=150, alpha=0.02, beta=0.02, learning_rate=0.02, crop_share=0.3
    )
    teacher.rename(space.root / "deleted")
    assert_matches_stock(space, student.output_folder_base, [fold], "--sliding-window")


@pytest.mark.parametrize("options", [{}, {"dimensions": 3, "residual": True, "labels": REGIONS}])
def test_stock_ensembles(workspace, options):
    space = workspace(**options)
    space.teacher(0)
    content = assert_matches_stock(space, space.teacher(1, seed=1), [0, 1]).read_bytes()
    assert not [text for text in (str(space.root), "site-packages", ".py", "case0") if text.encode() in content]
    onnx.checker.check_model(content)
    assert len(onnx.load_from_string(content).graph.output) == 1


def test_folding_matches_batch_norm_and_follows_each_load(workspace):
    space = workspace()
    first, second = (space.train("DPU", fold, seed=fold).student.eval() for fold in (0, 1))
    image = torch.randn(2, 1, 32, 32)
    first(image)
    first.load_state_dict(second.state_dict())
    for unit in second.modules():
        unit.training = hasattr(unit, "norm")  # Unfolded, but with the norm itself in evaluation.
    torch.testing.assert_close(first(image), second(image))


def test_int8_is_chosen_only_when_shown_safe(workspace, tmp_path, monkeypatch):
    space, model = workspace(), tmp_path / "m.onnx"
    folder = Path(space.train("DPUFast").output_folder_base)

    def about(folder=folder):
        assert cli("export", folder, "-o", model) == 0
        return Segmenter(model).spec.about

    for limit in ("MEAN", "STRUCTURE", "CASE", "STRUCTURE_IN_CASE"):
        monkeypatch.setattr(held_out, f"INT8_{limit}", 100)
    assert about(space.teacher())["precision"] == "fp32"
    assert about()["precision"] == "int8"
    constants = onnx.load(model).graph.initializer
    weights = [onnx.numpy_helper.to_array(each) for each in constants if each.data_type == onnx.TensorProto.INT8]
    assert 2 * 255 * max(np.abs(w.astype(int)).max() for w in weights) < 2**15  # No saturation without VNNI.
    monkeypatch.setattr(held_out, "INT8_CASE", -100)
    assert "the limit is" in about()["precision_reason"]
    monkeypatch.delenv("nnUNet_raw")
    assert "no labelled cases" in about()["precision_reason"]
    network = TrainedModel.load(locate(folder)).networks["0"]
    for parameter in network.decoder.seg_layers.parameters():
        parameter += 1
    with pytest.raises(DPUError, match="differs from torch"):
        check_against_torch(model.read_bytes(), Ensemble([network]), Segmenter(model).spec)


@pytest.mark.parametrize(
    ("cases", "structures", "points", "reason"),
    [
        (slice(None), slice(None), 0.05, None),
        (slice(None), slice(None), 0.2, "in the mean"),
        (slice(None), slice(7, 8), 3, "on s7, and"),
        (slice(3, 4), slice(None), 2, "points in one case"),
        (slice(3, 4), slice(7, 8), 10, "on s7 in one case"),
    ],
)
def test_int8_is_judged_by_structure_and_by_case(cases, structures, points, reason):
    def scores(dice):
        blank = Score(*[0] * len(Score._fields))
        return {f"c{i}": {n: blank._replace(dice=d) for n, d in zip(names, row)} for i, row in enumerate(dice)}

    names, before = [f"s{index}" for index in range(100)], np.full((40, 100), 0.9)
    after = before.copy()
    after[cases, structures] -= points / 100
    safe, why = held_out.judge_int8(scores(before), scores(after), names)
    assert safe == (reason is None)
    assert (reason or "moves Dice by -0.05") in why
    assert held_out.unseen(scores(before), [*names, "rare"]) == ["rare"]


def test_many_classes_get_smaller_passes_and_the_same_cost():
    spec = toy_spec(make_setup(dimensions=3), patch=[112, 112, 128], stride=[16] * 3, head_labels=list(range(118)))
    assert affordable_patch(spec) == [48, 48, 48]
    spec = toy_spec(make_setup(), stride=[8, 8])
    assert affordable_patch(spec) == spec.patch
    network = Ensemble([torch.nn.Conv2d(1, 4, 3, stride=2, padding=1)])
    with FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, 1, *spec.patch))
    assert cost(network, spec)["macs"] == counter.get_total_flops() // 2


@pytest.mark.parametrize(
    "change",
    [
        {"preprocessor_name": "Mine"},
        {"normalization_schemes": ["Mine"]},
        {"resampling_fn_data": "Mine"},
        {"plans": {"image_reader_writer": "Mine"}},
    ],
)
def test_what_the_runtime_cannot_reproduce_is_refused_by_name(change):
    with pytest.raises(DPUError, match=r"cannot reproduce .* Mine"):
        describe(TrainedModel(make_setup(**change), {"0": None}, "", (), leaked=False), None)


def test_the_example_model_on_real_scans(real_data):
    segmenter = Segmenter(Path(__file__).parents[1] / "examples/acdc/model.onnx")
    mask = segmenter.segment_file(real_data / "raw/Dataset027_ACDC/imagesTs/patient002_ED_0000.nii.gz")
    truth = read(real_data / "raw/Dataset027_ACDC/labelsTs/patient002_ED.nii.gz")
    assert 2 * ((mask == truth) & (truth > 0)).sum() / ((mask > 0).sum() + (truth > 0).sum()) > 0.9
    assert np.array_equal(segmenter.segment_file(real_data / "odd/acdc_sform_disagrees_with_pixdim.nii.gz"), mask)
