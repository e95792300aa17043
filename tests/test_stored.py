"""Files of every format version keep opening, and keep giving the answer that they gave."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint
from toys import CPU, stock_predictor

from nnunet_dpu.files import read_json
from nnunet_dpu.runtime import Segmenter
from nnunet_dpu.runtime.engine import graph_for, metadata
from nnunet_dpu.trained.location import locate
from nnunet_dpu.trained.model import TrainedModel
from nnunet_dpu.trainers.variants import nnUNetTrainerDPUFast

STORED = Path(__file__).with_name("stored")
VERSIONS = sorted(STORED.glob("v*"))


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_models_answer_as_they_did(folder):
    stored = np.load(folder / "answers.npz")
    for network in (TrainedModel.load(locate(folder)).networks["0"], stock_predictor(folder).network.eval()):
        np.testing.assert_allclose(network(torch.tensor(stored["patch"])).detach(), stored["logits"], atol=1e-3)
    assert (
        Segmenter(folder / "model.onnx").segment_array(stored["scan"], (8, 1.5, 1.5)) == stored["mask"]
    ).mean() > 0.998


def test_a_3d_student_answers_from_its_cpu_graph_as_it_did():
    model, stored = STORED / "3d/model.onnx", np.load(STORED / "3d/answers.npz")
    content = model.read_bytes()
    assert graph_for("cpu", content, metadata(content)) != content
    assert (Segmenter(model).segment_array(stored["scan"], (1.3, 0.8, 1.1)) == stored["mask"]).mean() > 0.998


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_checkpoints_resume(folder, workspace):
    space, plans = workspace(), read_json(folder / "plans.json")
    model = shutil.copytree(folder, space.results / "nnUNetTrainerDPUFast__nnUNetPlans__2d")
    (model / "fold_0/checkpoint_final.pth").rename(model / "fold_0/checkpoint_latest.pth")
    del plans["configurations"]["2d"]["dpu_architecture"]
    plans["configurations"]["2d"]["dpu"]["iterations_per_epoch"] += 1
    trainer = nnUNetTrainerDPUFast(plans, "2d", 0, space.setup.dataset, CPU)
    maybe_load_checkpoint(trainer, continue_training=True, validation_only=False)
    trainer.run_training()
    assert trainer.record["terms"][-1]["supervised"] < 0
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {0, 101}
