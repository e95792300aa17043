"""`nnunet-dpu demo`: the whole job on generated data."""

import contextlib
import io
import logging
import shutil
from pathlib import Path
from typing import Any

import torch
from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprint_dataset, plan_experiment_dataset
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from tqdm import tqdm

from nnunet_dpu.datasets.phantom import write_phantom
from nnunet_dpu.devices import keep_freed_memory
from nnunet_dpu.errors import DPUError
from nnunet_dpu.files import read_json, write_json
from nnunet_dpu.runtime import Segmenter
from nnunet_dpu.runtime.batch import segment_cases
from nnunet_dpu.runtime.cases import find_cases
from nnunet_dpu.trained.location import FINAL
from nnunet_dpu.workflows.distill import Job, run_job
from nnunet_dpu.workflows.environment import variables

DATASET_ID, DATASET = 999, "Dataset999_Phantom"
TEACHER_STEPS = 500
STUDENT = {"epochs": 6, "iterations_per_epoch": 200}
logger = logging.getLogger(__name__)


def run_demo(folder: Path) -> tuple[dict[str, Any], Path]:
    """Generate, train a teacher, distil, export and predict. Returns the report's facts and page."""
    folder = folder.absolute()
    raw = folder / "raw" / DATASET
    if folder.exists() and any(folder.iterdir()) and not raw.parent.exists():
        raise DPUError(f"{folder} holds other files. Name a new folder for the demo.")
    logger.info("1/4 Generating a cardiac phantom. It is synthetic: its scores say nothing about real hearts.")
    if not raw.exists():
        write_phantom(raw)
    teacher = folder / "results" / DATASET / "nnUNetTrainer__nnUNetPlans__2d"
    with variables(
        nnUNet_raw=raw.parent, nnUNet_preprocessed=folder / "preprocessed", nnUNet_results=folder / "results"
    ):
        logger.info("2/4 Training a small stock nnU-Net as the teacher.")
        if not (teacher / "fold_0" / FINAL).exists():
            with contextlib.redirect_stdout(io.StringIO()):
                _train_teacher(raw, folder / "preprocessed")
        logger.info("3/4 Distilling it into DPU-Net Fast, and exporting that.")
        result = run_job(Job(teacher=teacher, output=folder / "model.onnx", settings=STUDENT, device="cpu"))
    logger.info("4/4 Segmenting new phantoms into %s.", folder / "masks")
    for outcome in segment_cases(Segmenter(folder / "model.onnx"), find_cases(raw / "imagesTs", 1), folder / "masks"):
        if outcome.error:
            raise DPUError(outcome.error)
    return result


def _train_teacher(raw: Path, preprocessed: Path) -> None:
    """nnU-Net's own plans and trainer, with a narrower network and a short schedule."""
    extract_fingerprint_dataset(DATASET_ID, num_processes=1, verbose=False, show_progress_bar=False)
    plans, _ = plan_experiment_dataset(DATASET_ID)
    configuration = plans["configurations"]["2d"]
    network = configuration["architecture"]["arch_kwargs"]
    configuration["batch_size"], network["features_per_stage"] = (
        4,
        [width // 2 for width in network["features_per_stage"]],
    )
    write_json(preprocessed / DATASET / "nnUNetPlans.json", plans)
    dataset, manager = read_json(raw / "dataset.json"), PlansManager(plans)
    (stored := preprocessed / DATASET / configuration["data_identifier"]).mkdir(exist_ok=True)
    for case in find_cases(raw / "imagesTr", 1):  # nnU-Net's workers would take longer to start than this takes.
        files = [str(case.files[0])], str(raw / "labelsTr" / f"{case.name}{case.ending}")
        DefaultPreprocessor(verbose=False).run_case_save(
            str(stored / case.name), *files, manager, manager.get_configuration("2d"), dataset
        )
    # With these, `nnUNetv2_train` can go on in the demo's folders.
    shutil.copytree(raw / "labelsTr", preprocessed / DATASET / "gt_segmentations", dirs_exist_ok=True)
    keep_freed_memory()
    trainer = nnUNetTrainer(plans | {"continue_training": False}, "2d", 0, dataset, torch.device("cpu"))
    trainer.num_epochs, trainer.num_val_iterations_per_epoch = 5, 2
    trainer.num_iterations_per_epoch = TEACHER_STEPS // trainer.num_epochs
    step = trainer.train_step
    with tqdm(total=TEACHER_STEPS, desc="Teacher", unit="step", mininterval=2) as bar, variables(nnUNet_n_proc_DA=0):
        trainer.train_step = lambda batch: (step(batch), bar.update())[0]
        trainer.run_training()
