"""The teacher answers once."""

import gc
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from toys import CLASSES, CPU, REGIONS, heart, stock_predictor

from nnunet_dpu.distillation.answers import read_answer
from nnunet_dpu.distillation.examiner import Examiner
from nnunet_dpu.distillation.passes import Passes
from nnunet_dpu.distillation.teacher import Teacher
from nnunet_dpu.errors import DPUError
from nnunet_dpu.losses.answers import MISSING, unpack
from nnunet_dpu.trained.folds import open_teacher
from nnunet_dpu.trained.location import locate

MANY = {"background": 0} | {f"organ{label}": label for label in range(1, 30)}


def stock_teachers():
    gc.collect()
    return sum(type(thing) is PlainConvUNet for thing in gc.get_referrers(PlainConvUNet))


@pytest.mark.parametrize(
    ("options", "folds", "mirror", "agreement"),
    [
        ({}, 1, False, 0.998),
        ({"dimensions": 3}, 1, False, 0.995),
        ({"dimensions": 3, "labels": REGIONS, "residual": True}, 2, True, 0.995),
        ({"labels": {key: CLASSES[key] for key in ("background", "RV", "MYO")}}, 2, True, 0.995),
        ({"labels": MANY}, 1, False, 0.8),  # An untrained teacher's windows disagree far more than a trained one's.
    ],
)
def test_stored_answers_are_nnunets_prediction(workspace, tmp_path, monkeypatch, options, folds, mirror, agreement):
    if len(options.get("labels", "")) == 3:
        monkeypatch.setattr("toys.heart", lambda seed: (heart(seed)[0], heart(seed)[1] % 3))
    space = workspace(**options)
    folder = [space.teacher(fold, seed=fold) for fold in range(folds)][-1]
    image = np.random.default_rng(0).standard_normal((1, 5, 27, 50), np.float32)
    passes = Passes(teacher=open_teacher(locate(folder)), device=CPU, mixed_precision=False)
    questions = [(tmp_path / "answer.b2nd", lambda: image)]
    passes.run([questions], 1e9 * mirror, essential=1)
    answer = read_answer(questions[0][0])
    expected = stock_predictor(folder, range(folds), mirror=mirror).predict_logits_from_preprocessed_data(
        torch.tensor(image)
    )
    found = unpack(torch.tensor(answer.best[:]).movedim(0, -1), len(expected)).dense(len(expected)).movedim(-1, 0)
    same = (found > 0) == (expected > 0) if space.setup.labels.has_regions else found.argmax(0) == expected.argmax(0)
    assert same.float().mean() > agreement
    assert (answer.passes, answer.best.shape) == (folds * 4**mirror, (3, 5, 27, 50))


def test_class_vectors_are_the_mean_features_under_the_teachers_masks(workspace):
    model = open_teacher(locate(workspace().teacher()))
    image = np.random.default_rng(0).standard_normal((1, 3, 32, 32), np.float32)
    vectors = Examiner(model.networks["0"], model.setup, CPU, mixed_precision=False).answer(image).vectors
    assert vectors.scales == [([1, 1], 8), ([2, 2], 8), ([4, 4], 16)]
    logits, features = Teacher([model.networks["0"]], CPU, 2)(torch.tensor(image[None, :, 2]), [(32, 32)])
    labels, (heads, values) = logits[0][0].argmax(0)[1::2, 1::2], vectors.near(2)
    assert len(labels.unique()) > 1
    for head in labels.unique():
        expected = features[1][0][:, labels == head].mean(1)
        np.testing.assert_allclose(values[heads == int(head)][0, 8:16], expected, atol=1e-4)


def test_every_step_is_taught_by_a_teacher_that_is_gone_and_reruns_share_its_answers(workspace, monkeypatch):
    space, before = workspace(), stock_teachers()
    space.teacher()
    trainer = space.trainer()
    trainer.on_train_start()
    assert stock_teachers() == before
    monkeypatch.setattr(Teacher, "__call__", None)
    projections = [parameter.clone() for parameter in trainer.stepper.objective.method.parameters()]
    for step in range(3):
        terms = trainer.stepper(*trainer.batches.for_step(step, crops=step < 2), step=step, learning_rate=1e-3)
        assert list(terms) == ["supervised", "kd", "avkd"]
        assert min(terms["kd"], terms["avkd"]) > 0
    assert not any(map(torch.equal, projections, trainer.stepper.objective.method.parameters()))
    assert list(space.train("DPUMSKD", teacher_share=1e-9).record["terms"][0]) == ["supervised", "kd"]
    shutil.rmtree(space.results / "nnUNetTrainer__nnUNetPlans__2d")
    space.teacher(seed=1)
    with pytest.raises(TypeError):  # Another teacher is asked afresh.
        space.train("DPUMAVKD")


def test_answers_are_warped_with_the_patch(workspace):
    space = workspace()
    space.teacher()
    trainer = space.trainer(augmentation="strong")
    trainer.on_train_start()
    cases = trainer.batches.training.cases
    for index in range(len(cases)):
        cases[index].answer[:] = cases[index].labels.clip(0)  # The cache hands out these very arrays.
    _, reference = trainer.batches.training.finish(trainer.batches.training.cut([0], 16, [32, 32], 1))
    assert reference.labels.any()
    assert all(torch.equal(answers.clamp_min(0), reference.labels) for answers in reference.answers.unbind(1))


def test_cases_that_the_teacher_does_not_reach_train_on_their_labels(workspace):
    space = workspace()
    space.teacher()
    trainer = space.train(minutes=0.002, teacher_share=0, batch_size=8)
    assert "answered 1 of 4 cases" in Path(trainer.log_file).read_text()
    reference = trainer.batches.for_step(0, crops=True)[1]
    unanswered = (reference.answers == MISSING).flatten(1).all(1)
    assert 0 < unanswered.sum() < len(unanswered)
    assert reference.labels[unanswered].any()
    assert not reference.vectors[unanswered].any()


def test_one_fold_at_a_time_is_in_memory(workspace, tmp_path):
    space, before, counts = workspace(), stock_teachers(), []
    folder = [space.teacher(fold, seed=fold, mirror=None) for fold in range(3)][-1]
    passes = Passes(teacher=open_teacher(locate(folder)), device=CPU, report=lambda _: counts.append(stock_teachers()))
    questions = [(tmp_path / "answer.b2nd", lambda: np.ones((1, 1, 32, 32), np.float32))]
    passes.run([questions], 1e9, essential=1)
    assert counts == [before + 2] * 3  # As it was read, and as it runs.


@pytest.mark.parametrize("interval", [None, 1])
def test_a_teacher_without_decoder_features_teaches_by_its_logits(workspace, interval):
    space = workspace()
    trainer, teacher = space.trainer(teacher_interval=interval), open_teacher(locate(space.teacher()))
    trainer.teacher = type(teacher)(**vars(teacher) | {"networks": {"0": torch.nn.Conv2d(1, 4, 1)}})
    trainer.run_training()
    assert list(trainer.record["terms"][0]) == ["supervised", "kd"]


def test_inheritance_needs_no_method(workspace, monkeypatch):
    space = workspace()
    monkeypatch.setenv("nnUNet_dpu_teacher", str(space.teacher()))
    with pytest.raises(DPUError, match="only in being wider"):
        space.train("DPUFast", inherit=True)
    monkeypatch.setenv("nnUNet_dpu_teacher", space.train("DPUFastMAVKD", width=20).output_folder)
    trainer = space.train("DPUFast", inherit=True)
    assert "starts from the teacher's weights" in Path(trainer.log_file).read_text()
    assert list(trainer.record["terms"][0]) == ["supervised"]


@pytest.mark.parametrize(("device", "expected"), [("cpu", 3), ("meta", 0.25)])
def test_a_slow_first_window_counts_only_on_a_cpu(monkeypatch, device, expected):
    clock = SimpleNamespace(monotonic=iter([0, 3, 3, 3.25]).__next__)
    monkeypatch.setattr("nnunet_dpu.distillation.examiner.time", clock)
    answer = SimpleNamespace(logits=[torch.zeros(1)])
    examiner = SimpleNamespace(_run=lambda *_: answer, _channels=1, _patch=(8, 8), _device=torch.device(device))
    assert Examiner.seconds_a_window(examiner) == expected
