"""The CUDA paths. They skip without a GPU; `NNUNET_DPU_DEVICE=cpu` tries the tests themselves."""

import contextlib
import json
import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint
from toys import SHORT, cli, heart, stock_predictor

from nnunet_dpu.runtime import Segmenter

DEVICE = torch.device(os.environ.get("NNUNET_DPU_DEVICE", "cuda"))
ON_GPU = DEVICE.type == "cuda"
pytestmark = pytest.mark.skipif(ON_GPU and not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture(autouse=True)
def on_the_device(monkeypatch):
    monkeypatch.setattr("toys.DEVICE", DEVICE)
    monkeypatch.setenv("nnUNet_compile", "f")


@pytest.mark.parametrize(("dimensions", "interval"), [(2, None), (3, None), (2, 2)])
def test_training_and_resuming(workspace, dimensions, interval):
    space = workspace(dimensions=dimensions)
    space.teacher()
    settings = {"iterations_per_epoch": 60, "alpha": 0.02, "learning_rate": 0.02, "teacher_interval": interval}
    fold = Path(space.train(**settings).output_folder)
    (fold / "checkpoint_final.pth").rename(fold / "checkpoint_latest.pth")
    trainer = space.trainer(**settings, epochs=3)
    maybe_load_checkpoint(trainer, continue_training=True, validation_only=False)
    trainer.run_training()
    first, _, last = trainer.record["terms"]
    assert last["supervised"] < first["supervised"] - 0.2
    assert torch.backends.cudnn.benchmark == ON_GPU
    assert stock_predictor(fold.parent).network(torch.zeros(1, 1, *trainer.student_plan.patch)).isfinite().all()


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_step_never_waits_for_the_gpu(workspace):
    space = workspace()
    space.teacher()
    trainer = space.trainer(augmentation="strong")
    trainer.on_train_start()
    for step in range(12):
        with no_waiting() if ON_GPU and step > 1 else contextlib.nullcontext():
            terms = trainer.stepper(*trainer.batches.for_step(step, crops=True), step=step, learning_rate=1e-3)
    assert all(term.device.type == DEVICE.type and term.isfinite() for term in terms.values())


def test_distill(workspace, tmp_path):
    space = workspace()
    (tmp_path / "settings.json").write_text(json.dumps(SHORT))
    options = ["--images", space.raw / "imagesTr", "--settings", tmp_path / "settings.json", "--device", DEVICE]
    assert cli("distill", space.teacher(), *options, "-o", tmp_path / "m.onnx") == 0
    assert f"in torch on {DEVICE}" in (tmp_path / "m.report.html").read_text()


@pytest.mark.skipif(
    ON_GPU and "CUDAExecutionProvider" not in onnxruntime.get_available_providers(), reason="needs onnxruntime-gpu"
)
def test_prediction(model):
    masks = [Segmenter(model, device=name).segment_array(heart()[0].T, (8, 1.5, 1.5)) for name in ("cpu", str(DEVICE))]
    assert masks[0].any()
    assert np.equal(*masks).mean() > 0.999
