import os
from pathlib import Path

import hypothesis
import pytest
from toys import Workspace, cli, toy_model

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_outside_folders(monkeypatch):
    for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results", "nnUNet_dpu_teacher"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def real_data():
    if "NNUNET_DPU_DATA" not in os.environ:
        pytest.skip("NNUNET_DPU_DATA is not set")
    return Path(os.environ["NNUNET_DPU_DATA"])


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """Makes a tiny preprocessed dataset, with nnU-Net's variables pointing at it."""
    for kind in ("raw", "preprocessed", "results"):
        monkeypatch.setenv(f"nnUNet_{kind}", str(tmp_path / kind))
    return lambda **options: Workspace(tmp_path, **options)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return toy_model(tmp_path_factory.mktemp("model") / "toy.onnx")


@pytest.fixture
def until_export(monkeypatch):
    """Runs `distill` up to its export, which takes longer than these trainings. Returns each student and its steps."""
    students = []

    def stop(job, inputs, answering, student, settled, steps, made):
        students.append((student, steps))
        raise KeyboardInterrupt

    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr("nnunet_dpu.workflows.distill.stages._export_and_judge", stop)
            assert cli("distill", *arguments) == 130
        return students[-1]

    return run
