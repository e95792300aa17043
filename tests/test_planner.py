"""The rules that configure a student."""

import math
import multiprocessing.dummy
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props
from nnunetv2.run.run_training import maybe_load_checkpoint
from toys import CPU, heart, make_setup, read, stock_predictor

from nnunet_dpu.architectures.dpunet import DPUNet
from nnunet_dpu.errors import DPUError
from nnunet_dpu.files import read_json
from nnunet_dpu.trainers import hooks
from nnunet_dpu.trainers.planner import augmentation_strength
from nnunet_dpu.trainers.symmetry import mirror_pairs
from nnunet_dpu.trainers.variants import nnUNetTrainerDPU, nnUNetTrainerDPUFast

CUDA = torch.device("cuda")


def planned(patch, spacing, classes=4, **settings):
    """As nnU-Net plans a patch."""
    _, strides, kernels, patch, _ = get_pool_and_conv_props(spacing, patch, 4, 999)
    labels = {"background": 0} | {str(label): label for label in range(1, classes)}
    setup = make_setup(
        dimensions=len(patch), labels=labels, patch_size=list(map(int, patch)), spacing=spacing, dpu=settings
    )
    setup.configuration.network_arch_init_kwargs.update(strides=strides, kernel_sizes=kernels)
    return setup


@given(
    st.lists(st.tuples(st.integers(16, 320), st.sampled_from([0.5, 0.8, 1.5, 3.0, 8.0])), min_size=2, max_size=3),
    st.integers(2, 160),
    st.sampled_from([nnUNetTrainerDPU, nnUNetTrainerDPUFast]),
    st.sampled_from([CPU, CUDA]),
)
def test_any_plans_give_a_student_that_fits_its_patch_and_its_crop(axes, classes, trainer, device):
    setup = planned(*map(list, zip(*axes)), classes)
    plan = trainer.plan(setup, device)[1]
    stride = np.prod(plan.network.strides, 0)
    assert not np.mod([plan.patch, plan.crop], stride).any()
    assert all(np.less_equal(plan.crop, plan.patch))
    assert math.prod(plan.crop // stride) * 2 * plan.batch_size >= 16  # BatchNorm has something to go by.
    assert all(np.less_equal(plan.patch, setup.configuration.patch_size))
    assert math.prod(plan.patch) < 1.6 * 2**18 if device == CPU else plan.patch == setup.configuration.patch_size


def test_capacity_follows_the_classes_and_the_patch_the_schedule():
    def plan(classes, device=CPU, **settings):
        return nnUNetTrainerDPUFast.plan(planned([112, 112, 128], [3.0] * 3, classes, **settings), device)[1]

    assert plan(2).network.widths[0] < plan(20).network.widths[0] < plan(152).network.widths[0]
    assert plan(118).patch == plan(118, minutes=8).patch == [64] * 3
    assert plan(118, minutes=1000).patch == plan(118, CUDA).patch == [112, 112, 128]
    assert len(plan(118).network.widths) < len(plan(118, CUDA).network.widths)
    chosen = plan(118, width=12, patch_size=[32, 64, 64], crop_size=[16, 16, 32], batch_size=3, downsamplings=1)
    assert (chosen.network.widths, chosen.patch, chosen.crop, chosen.batch_size) == (
        [12, 12],
        [32, 64, 64],
        [16, 16, 32],
        3,
    )
    with pytest.raises(DPUError, match="crop_size"):
        plan(118, crop_size=[30, 30, 30])


@pytest.mark.parametrize(("patch", "first_stride"), [([56, 40], [1, 1]), ([64, 40], [2, 2])])
def test_fast_keeps_the_full_resolution_of_a_small_image(patch, first_stride):
    assert nnUNetTrainerDPUFast.plan(planned(patch, [1.0, 1.0]))[1].network.strides[0] == first_stride


def test_only_ct_is_windowed():
    setup = make_setup(channels=2, normalization_schemes=["CTNormalization", "ZScoreNormalization"])
    spec, ramp = nnUNetTrainerDPUFast.plan(setup)[1].network, torch.linspace(-6, 6, 121).expand(1, 2, 1, -1)
    ct, other = DPUNet(spec, 2, 4).window(ramp)[0, :, 0].diff() * 10
    assert ct.argmax() in (59, 60)
    assert 1 < ct.min() < 1.1 < 4 < ct.max()
    torch.testing.assert_close(other, torch.ones(120))
    assert nnUNetTrainerDPUFast.plan(make_setup())[1].network.windows is None


def test_augmentation_grows_with_the_schedule_and_falls_with_the_data():
    def strength(voxels, **settings):
        return augmentation_strength(
            *nnUNetTrainerDPUFast.plan(planned([256, 224], [1.0, 1.0], **settings)), CPU, voxels
        )

    assert strength(1e7, minutes=0.1) < strength(1e7, minutes=5) < strength(5e6, minutes=5) <= 1
    assert strength(1e8, epochs=1) < strength(1e8)


@given(st.integers(0, 1000), st.integers(0, 2))
def test_mirror_images_are_found_along_their_axis_only(seed, axis):
    rng, cases = np.random.default_rng(seed), []
    shape = np.diag([3, 4, 6]) + rng.uniform(-1, 1, (3, 3))
    for _ in range(5):
        left, right = (rng.standard_normal((256, 3)) @ shape + 30 * np.eye(3)[axis] for _ in range(2))
        right[:, axis] *= -1
        cases.append({1: left, 2: 12 * rng.standard_normal((256, 3)) + 70, 3: right})
    assert mirror_pairs(cases) == {axis: (1, 3)}
    assert mirror_pairs([{1: case[1], 2: case[2], 3: case[1] + 1} for case in cases]) == {}


def kidneys(seed):
    image, labels = heart(seed)
    labels[:] = 0
    labels[5:12, 10:22, 1:4], labels[28:35, 10:22, 1:4] = 1, 2
    return image, labels


def test_left_and_right_are_never_mirrored_and_a_resume_keeps_the_plan(workspace, monkeypatch):
    monkeypatch.setattr("toys.heart", kidneys)
    space = workspace()
    first = space.train("DPUFast")
    assert not first.batches.training.mirror_axes
    assert first.batches.training.augmentation.angle < 1
    assert stock_predictor(first.output_folder_base).allowed_mirroring_axes is None
    assert "RV and MYO are mirror images" in Path(first.log_file).read_text()
    fold = Path(first.output_folder)
    (fold / "checkpoint_final.pth").rename(fold / "checkpoint_latest.pth")
    monkeypatch.setattr("nnunet_dpu.trainers.planner.CPU_PATCH_VOXELS", 16**2)
    assert nnUNetTrainerDPUFast.plan(space.setup)[1].patch == [16, 16]
    second = space.trainer("DPUFast", epochs=3, iterations_per_epoch=30)
    maybe_load_checkpoint(second, continue_training=True, validation_only=False)
    second.run_training()
    assert (second.student_plan, second.recipe) == (first.student_plan, first.recipe)
    assert space.train("DPUFast", fold=1, mirror_axes=[0]).inference_allowed_mirroring_axes == (0,)


def test_progress_shows_within_an_epoch(workspace, monkeypatch):
    monkeypatch.setattr(hooks, "QUIET_SECONDS", 0)
    assert "Epoch 0, step 1: supervised" in Path(workspace().train("DPUFast").log_file).read_text()


def test_mps_is_refused_at_start_up():
    setup = make_setup()
    with pytest.raises(DPUError, match="mps is not supported"):
        nnUNetTrainerDPUFast(setup.plans.plans, "2d", 0, setup.dataset, torch.device("mps"))


def test_the_final_validation_of_many_classes_gives_nnunets_masks(workspace, tmp_path, monkeypatch):
    labels = {"background": 0} | {str(label): label for label in range(1, 20)}
    transposed = {"transpose_forward": [0, 2, 1], "transpose_backward": [0, 2, 1]}
    space = workspace(labels=labels, patch_size=[48, 48], plans=transposed)
    trainer = space.train("DPUFast", epochs=1, iterations_per_epoch=150, learning_rate=0.02, mixed_precision=False)
    monkeypatch.setattr("multiprocessing.get_context", lambda _: multiprocessing.dummy)
    trainer.perform_actual_validation()
    stock = stock_predictor(trainer.output_folder_base, mirror=True)
    stock.predict_from_files_sequential([[str(space.cases[0].files[0])]], str(tmp_path))
    ours, theirs = (read(folder / "case0.nii.gz") for folder in (Path(trainer.output_folder, "validation"), tmp_path))
    assert len(np.unique(theirs)) > 2
    assert (ours == theirs).mean() > 0.995
    assert read_json(Path(trainer.output_folder, "validation/summary.json"))["mean"]["3"]["Dice"] > 0.5
