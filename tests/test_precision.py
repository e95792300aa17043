"""Mixed precision gives the gradients that fp32 gives."""

import itertools
from functools import partial

import pytest
import torch

from nnunet_dpu.architectures.blocks import channels_last, convolution
from nnunet_dpu.devices import training_precision
from nnunet_dpu.distillation.teacher import Teacher
from nnunet_dpu.trainers import optimizers


def gradients(layer, images, mixed):
    layer.zero_grad()
    images = images.detach().requires_grad_()
    with training_precision(images, mixed=mixed):
        output = layer(images)
    output.float().backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(1)))
    return layer.weight.grad.clone(), images.grad


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("kernel", "channels", "dilation", "stride"),
    [
        *[(kernel, 48, dilation, 1) for kernel in [(3, 3), (3, 3, 3), (1, 3, 3), (3, 1, 3)] for dilation in (1, 2)],
        *[((3,) * axes, channels, 1, 2) for axes in (2, 3) for channels in (1, 4)],
        ((1, 1, 1), 16, 1, 1),
    ],
)
def test_every_convolution_at_every_small_size(kernel, channels, dilation, stride, threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    layout, padding = channels_last(len(kernel)), [size // 2 * dilation for size in kernel]
    layer = convolution(channels, 48, kernel, stride=stride, padding=padding, dilation=dilation).to(
        memory_format=layout
    )
    for size in itertools.product([1, 2, 3, 4], *[[1, 2, 3, 7]] * (len(kernel) - 1)):
        images = torch.randn(4, channels, *(stride * n for n in size)).contiguous(memory_format=layout)
        for found, exact in zip(gradients(layer, images, True), gradients(layer, images, False)):
            assert (found - exact).norm() < 0.02 * exact.norm(), size


@pytest.mark.parametrize(
    ("dimensions", "patch"), [(2, [16, 16]), (2, [48, 32]), (3, [4, 16, 16]), (3, [4, 32, 32]), (3, [8, 32, 16])]
)
@pytest.mark.parametrize("crops", [True, False])
def test_a_whole_step(workspace, dimensions, patch, crops):
    trainer = workspace(dimensions=dimensions).trainer(
        "DPUFast", width=48, downsamplings=2, patch_size=patch, batch_size=4
    )
    trainer.on_train_start()
    batch, found = trainer.batches.for_step(0, crops=crops), []
    for mixed in (True, False):
        objective = type(trainer.stepper.objective)(**vars(trainer.stepper.objective) | {"mixed_precision": mixed})
        loss = objective.terms(trainer.student.train(), *batch, 0)["supervised"]
        found.append(torch.autograd.grad(loss, [p for p in trainer.student.parameters() if p.ndim > 1]))
    assert max((ours - exact).norm() / exact.norm() for ours, exact in zip(*found)) < 0.6  # ReLUs switch on rounding.


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="this CPU trains in fp32 anyway")
@pytest.mark.parametrize("mixed", [True, False])
def test_the_setting_reaches_the_optimiser_and_the_teacher(workspace, monkeypatch, mixed):
    space, seen = workspace(), set()
    space.teacher()

    def spy(original):
        return lambda *given: seen.add((original.__name__, torch.is_autocast_enabled("cpu"))) or original(*given)

    for owner, name in [(optimizers, "_orthogonalise"), (Teacher, "__call__")]:
        monkeypatch.setattr(owner, name, spy(getattr(owner, name)))
    space.train(mixed_precision=mixed)
    assert seen == {("_orthogonalise", mixed), ("__call__", mixed)}
