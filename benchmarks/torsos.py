"""The 118-class dataset, teachers and training of `many_classes.py`, in a process of their own."""

import os
import sys
import time
from pathlib import Path

import nibabel
import numpy as np
import torch
from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_dpu.datasets.layout import LabelledScan, write_dataset
from nnunet_dpu.files import read_json, write_json
from nnunet_dpu.trainers.variants import nnUNetTrainerDPUFast

NUMBER, DATASET, CLASSES, CONFIGURATION = 297, "Dataset297_Torsos", 118, "3d_fullres"


def make(folder: Path) -> None:
    """Four model-labelled abdomens stacked, with their labels shifted to fill all classes, make one training case."""
    odd, rng = Path(os.environ["NNUNET_DPU_DATA"], "odd"), np.random.default_rng(0)
    torso, abdomen, labelled = (
        nibabel.load(odd / f"{name}_ct_3mm{end}.nii.gz")
        for name, end in [("torso", ""), ("abdomen", ""), ("abdomen", "_labels")]
    )
    labels = np.unique(np.asarray(labelled.dataobj), return_inverse=True)[1]
    labels = np.concatenate([((labels + 30 * part - 1) % (CLASSES - 1) + 1) * (labels > 0) for part in range(4)], 2)
    image = np.tile(np.asarray(abdomen.dataobj, np.int16), 4)
    scans = [LabelledScan(f"case{n}", "train" if n > 1 else "val", image, labels, abdomen.affine) for n in range(6)]
    write_dataset(folder / "raw" / DATASET, scans, channel="CT", labels=[f"organ{n}" for n in range(1, CLASSES)])
    planning.extract_fingerprint_dataset(NUMBER, num_processes=2)
    plans, _ = planning.plan_experiment_dataset(NUMBER)
    plans["image_reader_writer"] = "NibabelIOWithReorient"
    planned = plans["configurations"][CONFIGURATION]
    planned |= {"patch_size": [112, 112, 128], "batch_size": 2}
    planned["architecture"]["arch_kwargs"] |= {
        "n_stages": 5,
        "features_per_stage": [32, 64, 128, 256, 320],
        "kernel_sizes": [[3] * 3] * 5,
        "strides": [[1] * 3] + [[2] * 3] * 4,
        "n_conv_per_stage": [2] * 5,
        "n_conv_per_stage_decoder": [2] * 4,
    }
    write_json(folder / "preprocessed" / DATASET / "nnUNetPlans.json", plans)
    planning.preprocess_dataset(NUMBER, configurations=[CONFIGURATION], num_processes=[2])
    for folds in (1, 5):
        write_teacher(folder / f"teacher{folds}", plans, read_json(folder / "raw" / DATASET / "dataset.json"), folds)
    (folder / "scans").mkdir()
    for number in range(4):
        noisy = np.asarray(torso.dataobj) + rng.normal(0, 10, torso.shape)
        nibabel.save(nibabel.Nifti1Image(noisy.astype(np.int16), torso.affine), folder / f"scans/torso{number}.nii.gz")


def write_teacher(folder: Path, plans: dict, dataset: dict, folds: int, mirror_axes: tuple | None = None) -> None:
    """A stock model folder with random weights."""
    manager = PlansManager(plans)
    for fold in range(folds):
        torch.manual_seed(fold)
        network = nnUNetTrainer.build_network_architecture(
            manager, manager.get_configuration(CONFIGURATION), 1, len(dataset["labels"])
        )
        checkpoint = {
            "network_weights": network.state_dict(),
            "trainer_name": "nnUNetTrainer" if mirror_axes else "nnUNetTrainer_4000epochs_NoMirroring",
            "init_args": {"configuration": CONFIGURATION, "fold": fold},
            "inference_allowed_mirroring_axes": mirror_axes,
        }
        (folder / f"fold_{fold}").mkdir(parents=True)
        torch.save(checkpoint, folder / f"fold_{fold}/checkpoint_final.pth")
    write_json(folder / "plans.json", plans)
    write_json(folder / "dataset.json", dataset)


def train(folder: Path, results: Path) -> None:
    """The network's share is its forward and backward passes, without the loss's."""
    plans, dataset = (
        read_json(folder / "preprocessed" / DATASET / f"{name}.json") for name in ("nnUNetPlans", "dataset")
    )
    plans["configurations"][CONFIGURATION]["dpu"] = {"minutes": 1, "val_iterations_per_epoch": 1}
    trainer = nnUNetTrainerDPUFast(plans, CONFIGURATION, 0, dataset, torch.device("cpu"))
    trainer.initialize()
    marks: list[float] = []

    def mark(*_: object) -> None:
        if trainer.student.training:
            marks.append(time.perf_counter())

    def before_backward(_: object, __: object, logits: torch.Tensor) -> None:
        if logits.requires_grad:
            logits.register_hook(mark)

    trainer.student.register_forward_pre_hook(mark)
    trainer.student.register_forward_hook(mark)
    trainer.student.decoder.seg_layers[-1].register_forward_hook(before_backward)
    next(trainer.student.parameters()).register_hook(mark)
    trainer.run_training()
    seconds, spans = trainer.record["seconds"], np.diff(np.reshape(marks, (-1, 2)))
    facts = {"steps_a_minute": 60 * trainer.record["step"] / seconds, "network_share": spans.sum() / seconds}
    write_json(results / "facts.json", {name: round(float(value), 2) for name, value in facts.items()})


if __name__ == "__main__":
    paths = [Path(argument).absolute() for argument in sys.argv[2:]]
    os.environ.update(
        {f"nnUNet_{kind}": str(paths[0] / kind) for kind in ("raw", "preprocessed")}, nnUNet_results=str(paths[-1])
    )
    {"make": make, "train": train}[sys.argv[1]](*paths)
