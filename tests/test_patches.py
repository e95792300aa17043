"""Cutting, warping and distorting batches."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates, zoom
from torch.utils._python_dispatch import TorchDispatchMode

from nnunet_dpu.trainers import cases, intensities
from nnunet_dpu.trainers.augmentation import Augmentation, warp

seeds = st.integers(0, 1000)


@given(seeds, st.sampled_from([2, 3]))
def test_warping_matches_scipy(seed, axes):
    rng, size = np.random.default_rng(seed), [6, 8, 10]
    volumes = rng.integers(118, size=(2, 1, 6 if axes == 2 else 13, 14, 17))
    middle = (np.array(volumes.shape[-axes:]) / 2.1).reshape(-1, *[1] * axes)
    knots = np.stack([Augmentation.of(1, np.pi).knots(rng, size[-axes:]) + middle for _ in volumes])
    found = warp(torch.tensor(volumes).float(), torch.tensor(volumes), knots, size)
    for index, volume in enumerate(volumes):
        positions = np.indices(size).astype(float)
        positions[-axes:] = np.stack(
            [zoom(k, np.divide(size[-axes:], k.shape), order=1, mode="nearest") for k in knots[index]]
        ).reshape(axes, -1, *size[1:])
        linear, nearest = (map_coordinates(volume[0] * 1.0, positions, order=n, mode="nearest") for n in (1, 0))
        np.testing.assert_allclose(found[0][index, 0], linear, atol=2e-3)
        assert (found[1][index, 0].numpy() == nearest).mean() > 0.99


@pytest.mark.parametrize(("dimensions", "in_plane"), [(2, True), (3, True), (3, False)])
def test_labels_stay_on_their_voxels(workspace, dimensions, in_plane):
    trainer = workspace(dimensions=dimensions).trainer("DPUFast", augmentation=0.7)
    trainer.on_train_start()
    patches = trainer.batches.training
    patches = replace(patches, in_plane=in_plane, augmentation=replace(patches.augmentation, intensity=0))
    for index in range(len(patches.cases)):
        case = patches.cases[index]
        case.image[:] = case.labels == 3  # The cache hands out these very arrays.
    images, reference = patches.finish(patches.cut([0], 64, trainer.student_plan.patch, 0.5))
    pool, seen = reference.labels == 3, images[:, 0]
    assert ((seen > 0.5) & pool).sum() / ((seen > 0.5) | pool).sum() > 0.9
    assert 0 < (seen % 1 > 0).flatten(1).any(1).sum() < 64  # Some are warped, and some are not.


@given(seeds, st.sampled_from([(1, 12, 9), (5, 7, 6)]))
def test_hounsfield_units_change_least_and_all_stays_finite(seed, size):
    torch.manual_seed(seed)
    clean = torch.randn(32, 1, size[0], 1, 1).expand(-1, 2, *size) + torch.linspace(0, 3, size[2])
    clean[0] = 0
    images = clean.clone()
    intensities.distort(images, np.random.default_rng(seed), 0.5, [True, False])
    ct, mr = (images - clean).abs().mean((0, 2, 3, 4))
    assert 0 < ct < mr / 2
    assert images.isfinite().all()


def test_a_case_outside_the_cache_is_unpickled_once_and_gives_the_same_batches(workspace, monkeypatch):
    space, opened, batches = workspace(), [], []
    space.teacher()
    load = cases.load_pickle
    monkeypatch.setattr(cases, "load_pickle", lambda path: opened.append(path) or load(path))
    for megabytes in (100, 0):
        opened.clear()
        trainer = space.trainer(cache_megabytes=megabytes)
        trainer.on_train_start()
        images, reference = [trainer.batches.for_step(step, crops=False) for step in range(9)][-1]
        batches.append([images, reference.labels, reference.answers, reference.vectors])
        assert len(opened) == len(set(opened)) == 4
    torch.testing.assert_close(*batches, atol=0, rtol=0)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})

        self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        self.names.append(function.__name__)
        return result


def test_a_batch_takes_fewer_operations_than_its_step(workspace):
    trainer = workspace().trainer("DPUFast", augmentation="strong", batch_size=16)
    trainer.on_train_start()
    with Operations() as drawing:
        batch = trainer.batches.for_step(0, crops=True)
    with Operations() as stepping:
        trainer.stepper(*batch, step=0, learning_rate=1e-3)
    assert 50 < len(drawing.names) < len(stepping.names) / 2


def test_no_tensor_of_a_step_holds_every_class_at_every_voxel(workspace):
    labels = {"background": 0} | {f"organ{label}": label for label in range(1, 118)}
    space = workspace(dimensions=3, labels=labels, patch_size=[8, 64, 64])
    space.teacher()
    trainer = space.trainer(val_iterations_per_epoch=1, iterations_per_epoch=1, crop_share=0, teacher_share=1e-9)
    trainer.on_train_start()
    with Operations() as epoch:
        trainer._run_epoch()
    assert list(trainer.record["terms"][0]) == ["supervised", "kd", "avkd"]
    assert epoch.largest <= 8 * trainer.batch_size * 8 * 64 * 64


@pytest.mark.parametrize("taught", [False, True])
def test_a_step_reads_no_value_back_from_the_device(workspace, taught):
    """The meta device has no values, so any step that waited for one would fail."""
    space, meta = (
        workspace(labels={"background": 0} | {str(label): label for label in range(1, 40)}),
        torch.device("meta"),
    )
    space.teacher()
    trainer = space.trainer(
        "DPUFastMAVKD" if taught else "DPUFast", augmentation="strong", patch_size=[64, 64], teacher_share=1e-9
    )
    trainer.on_train_start()
    patches, objective = trainer.batches.training, trainer.stepper.objective
    patches = replace(patches, device=meta, heads=replace(patches.heads, members=patches.heads.members.to(meta)))
    for module in filter(None, [trainer.student, objective.method]):
        module.to(meta)
    trainer.device = meta
    trainer._start_stepper(objective)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "Generator", lambda device, real=torch.Generator: real())
        patch.setattr(
            torch.nn.utils, "get_total_norm", lambda tensors, foreach: torch.stack(torch._foreach_norm(tensors)).norm()
        )
        for step in range(2):
            terms = trainer.stepper(
                *patches.finish(patches.cut([step], 8, [64, 64], 0.5)), step=step, learning_rate=1e-3
            )
    assert [term.device for term in terms.values()] == [meta] * (1 + 2 * taught)
