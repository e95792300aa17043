"""A student that starts as its teacher, pruned."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from torch import nn
from toys import make_setup

from nnunet_dpu.architectures.dpunet import DPUNet
from nnunet_dpu.distillation.inheritance import can_pass_on, inherit
from nnunet_dpu.trainers.variants import nnUNetTrainerDPUFast


def network(dimensions=2, **settings):
    return DPUNet(
        nnUNetTrainerDPUFast.plan(make_setup(dimensions=dimensions, dpu={"downsamplings": 3} | settings))[1].network,
        1,
        4,
    )


def padded(small):
    """The same function at twice the width. The added channels are zero, and fall at random in every layer."""
    large = DPUNet(replace(small.spec, widths=[2 * width for width in small.spec.widths]), 1, 4)
    live = {width: torch.randperm(2 * width)[:width].sort().values for width in small.spec.widths}
    hidden = {width: torch.randperm(2 * width)[:width].sort().values for width in small.spec.widths}
    for name, tensor in large.named_parameters():
        source, places = small.get_parameter(name), []
        for axis, (ours, theirs) in enumerate(zip(source.shape[:2], tensor.shape)):
            inside = "first" in name if axis == 0 else "second" in name or "dilated" in name
            if ours == theirs:
                places.append(torch.arange(ours))
            elif ours in live:
                places.append((hidden if inside else live)[ours])
            else:  # Two concatenated inputs.
                places.append(torch.cat([live[ours // 2], ours + live[ours // 2]]))
        tensor.data.zero_()[torch.meshgrid(places, indexing="ij")] = source.data
    return large


@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize(
    "design",
    [
        {"width": [4, 6], "strided_stem": True},
        {"width": [4, 6]},
        {"network": "dpu", "width": 5},
        {"network": "pocket", "width": 5},
    ],
    ids=["fast", "fast on small patches", "dpu", "pocket"],
)
def test_a_teacher_that_fits_into_the_student_is_recovered(dimensions, design):
    torch.manual_seed(0)
    original, student = network(dimensions, **design), network(dimensions, **design)
    for name, tensor in original.named_parameters():
        if "residual" in name or "adapters" in name:  # Only the rest of the sum tells which channels these keep.
            tensor.data[1::2] = 0
    teacher = padded(original).eval()
    before = deepcopy(teacher.state_dict())
    seen, unseen = torch.randn(2, 64, 1, *[4, 32, 32][-dimensions:])
    assert can_pass_on(teacher, student)
    inherit(student, teacher, seen)
    with torch.no_grad():
        ours, theirs = student(unseen), original(unseen)
    assert (ours - theirs).square().mean() < 0.05 * theirs.var([0, *range(2, theirs.ndim)]).mean()
    torch.testing.assert_close(teacher.state_dict(), before)


def test_a_twin_is_copied():
    student, teacher = network(network="espnet"), network(network="espnet")
    assert can_pass_on(teacher, student)
    inherit(student, teacher, torch.randn(2, 1, 32, 32))
    torch.testing.assert_close(student.state_dict(), teacher.state_dict(), atol=0, rtol=0)


def test_layers_that_only_the_teacher_has_are_bridged():
    student, teacher = network(width=4), network(width=[4, 6, 8])
    before = deepcopy(student)
    assert can_pass_on(teacher, student)
    images = torch.randn(16, 1, 32, 32, generator=torch.Generator().manual_seed(0))
    inherit(student, teacher, images)
    errors = [nn.functional.mse_loss(side(images), teacher(images)) for side in (student, before)]
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"width": 8}, {"width": [16, 4]}),
        ({"width": [4, 8]}, {"width": 8}),
        ({"width": 4}, {"width": 8, "block": "dilated"}),
        ({"network": "espnet", "width": 10}, {"network": "espnet", "width": 20}),
    ],
)
def test_other_teachers_pass_nothing_on(ours, theirs):
    assert not can_pass_on(network(**theirs), network(**ours))


@pytest.mark.parametrize(
    ("settings", "pretrained", "inherits"),
    [({}, False, True), ({}, True, False), ({"inherit": False}, False, False), ({"width": 24}, False, False)],
)
def test_a_new_training_inherits_and_counts_the_time(workspace, monkeypatch, settings, pretrained, inherits):
    space = workspace()
    teacher = space.train("DPUFast", width=20, epochs=1)
    monkeypatch.setenv("nnUNet_dpu_teacher", teacher.output_folder)
    trainer = space.trainer(network="fast", **settings)
    if pretrained:
        trainer.initialize()
    trainer.on_train_start()
    ours, theirs = (side.student.decoder.stages[0].first.norm.weight for side in (trainer, teacher))
    assert torch.isin(ours, theirs).all() == inherits
    assert (trainer.schedule.seconds > 0) == inherits


def test_a_budget_that_inheriting_uses_up_still_gives_a_model(workspace, monkeypatch):
    space = workspace()
    monkeypatch.setenv("nnUNet_dpu_teacher", space.train("DPUFast", width=20, epochs=1).output_folder)
    assert space.train(network="fast", minutes=1e-6).record["step"] == 1


def test_a_deeper_teacher_gives_a_head_start(workspace, monkeypatch):
    space, losses = workspace(), []
    teacher = space.train("DPUFast", width=16, downsamplings=2, epochs=1, iterations_per_epoch=120, learning_rate=0.02)
    monkeypatch.setenv("nnUNet_dpu_teacher", teacher.output_folder)
    for name, inherits in {"DPU": False, "DPUKD": True}.items():
        student = space.train(name, network="fast", downsamplings=1, inherit=inherits, epochs=1)
        losses.append(student.record["terms"][0]["supervised"])
    assert losses[1] < losses[0] - 0.5
