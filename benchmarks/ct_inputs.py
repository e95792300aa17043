"""The scan and the students of `ct.py`, each made in a process of its own and kept."""

import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
import torch
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from torsos import CONFIGURATION, DATASET, write_teacher

from nnunet_dpu.architectures.dpunet import DPUNet
from nnunet_dpu.datasets.layout import LabelledScan, write_dataset
from nnunet_dpu.export.exporter import export_model
from nnunet_dpu.files import read_json, write_json
from nnunet_dpu.runtime.cases import find_cases
from nnunet_dpu.runtime.resampling import Resize
from nnunet_dpu.trained.dataset import RawDataset, Split
from nnunet_dpu.trained.location import locate
from nnunet_dpu.trained.model import Setup, TrainedModel
from nnunet_dpu.trainers.variants import nnUNetTrainerDPUFast
from nnunet_dpu.workflows.training import train

SHAPE = (512, 512, 300)
PREPROCESSED = os.environ.get("nnUNet_preprocessed", "")  # noqa: SIM112


class Student(NamedTuple):
    classes: int
    spacing: float
    steps: int
    start: str | None = None
    """The student whose weights it starts from."""


STUDENTS = {
    "3mm": Student(118, 3.0, 600),
    "1.5mm": Student(118, 1.5, 300, "3mm"),
    "15_classes": Student(15, 3.0, 400),
    "untrained": Student(118, 3.0, 0),
}


def _odd(name: str) -> nibabel.Nifti1Image:
    return nibabel.load(Path(os.environ["NNUNET_DPU_DATA"], "odd", f"{name}.nii.gz"))


def _enlarged(image: nibabel.Nifti1Image, shape: tuple[int, ...], order: int) -> tuple[np.ndarray, np.ndarray]:
    resize = Resize((image.shape, shape), ([1] * 3, [1] * 3), order=order, order_z=order, force_separate_z=False)
    return resize(np.asarray(image.dataobj, np.float32)), image.affine * [*np.divide(image.shape, shape), 1]


def scan(folder: Path) -> None:
    """The torso with noise of 20 HU, as a NIfTI file, as a DICOM series, and with the spacing of a larger field."""
    from pydicom import Dataset, FileMetaDataset, uid

    voxels, affine = _enlarged(_odd("torso_ct_3mm"), SHAPE, 3)
    voxels = (voxels + 20 * np.random.default_rng(0).standard_normal(SHAPE, np.float32)).astype(np.int16)
    for kind in ("nifti", "dicom", "wide"):
        (folder / kind).mkdir(parents=True, exist_ok=True)
    tags, lps = Dataset(), np.diag([-1, -1, 1]) @ affine[:3]
    spacing = np.linalg.norm(lps[:, :2], axis=0)
    tags.file_meta = FileMetaDataset()
    tags.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    tags.SOPClassUID, tags.Modality, tags.ImageType = uid.CTImageStorage, "CT", ["ORIGINAL", "PRIMARY", "AXIAL"]
    tags.StudyInstanceUID, tags.SeriesInstanceUID = uid.generate_uid(), uid.generate_uid()
    tags.ImageOrientationPatient = (lps[:, :2] / spacing).T.ravel().round(6).tolist()
    tags.PixelSpacing, tags.RescaleSlope, tags.RescaleIntercept = spacing[::-1].round(8).tolist(), 1, -1024
    for index in range(SHAPE[2]):
        tags.InstanceNumber, tags.ImagePositionPatient = index + 1, (lps @ [0, 0, index, 1]).round(6).tolist()
        tags.set_pixel_data(np.ascontiguousarray(voxels[..., index].T) + np.int16(1024), "MONOCHROME2", 16)
        tags.save_as(folder / f"dicom/{index:03d}.dcm", enforce_file_format=True)
    nibabel.save(nibabel.Nifti1Image(voxels, affine), folder / "nifti/torso_0000.nii.gz")
    wide = affine * [*np.divide([0.8, 0.8, 1.5], nibabel.affines.voxel_sizes(affine)), 1]
    nibabel.save(nibabel.Nifti1Image(voxels, wide), folder / "wide/torso_0000.nii.gz")


def unet(folder: Path) -> None:
    """The planned U-Net for head and neck, with random weights."""
    source = Path(PREPROCESSED, "Dataset701_HeadNeck")
    plans, dataset = (read_json(source / f"{name}.json") for name in ("nnUNetPlans", "dataset"))
    write_teacher(folder / source.name / f"nnUNetTrainer__nnUNetPlans__{CONFIGURATION}", plans, dataset, 1, (0, 1, 2))


def _setup(folder: Path) -> Setup:
    """The plans of `torsos.py`, which are shaped like TotalSegmentator's."""
    student, plans = STUDENTS[folder.name], read_json(folder.parents[1] / "torsos/teacher1/plans.json")
    plans["configurations"][CONFIGURATION] |= {
        "spacing": [student.spacing] * 3,
        "dpu": {"epochs": 1, "iterations_per_epoch": max(student.steps, 1), "mirror_axes": []},
    }
    plans["original_median_spacing_after_transp"] = [student.spacing] * 3
    return Setup(PlansManager(plans), CONFIGURATION, read_json(folder / "raw" / DATASET / "dataset.json"))


def fit(folder: Path) -> None:
    """A default student on the model-labelled abdomen. Its five validation cases are the same scan, and only let
    export choose which structures lose their islands. With fewer classes, structures share labels."""
    student, abdomen = STUDENTS[folder.name], _odd("abdomen_ct_3mm")
    shape = tuple(round(size * 3 / student.spacing) for size in abdomen.shape)
    image, affine = _enlarged(abdomen, shape, 3)
    labels = _enlarged(_odd("abdomen_ct_3mm_labels"), shape, 0)[0].astype(int)
    labels = ((labels - 1) % (student.classes - 1) + 1) * (labels > 0)
    scans = [
        LabelledScan(f"case{n}", "val" if n else "train", image.astype(np.int16), labels, affine) for n in range(6)
    ]
    shutil.rmtree(folder, ignore_errors=True)
    raw, preprocessed = folder / "raw" / DATASET, folder / "preprocessed" / DATASET
    write_dataset(raw, scans, channel="CT", labels=[f"organ{label}" for label in range(1, student.classes)])
    if not student.steps:
        return
    setup = _setup(folder)
    (cases := preprocessed / setup.configuration.data_identifier).mkdir(parents=True)
    files = [str(raw / "imagesTr/case0_0000.nii.gz")], str(raw / "labelsTr/case0.nii.gz")
    for name in ("case0", "case1"):
        DefaultPreprocessor(False).run_case_save(
            str(cases / name), *files, setup.plans, setup.configuration, setup.dataset
        )
    write_json(preprocessed / "splits_final.json", [{"train": ["case0"], "val": ["case1"]}])
    write_json(preprocessed / "dataset_fingerprint.json", {})
    trainer = nnUNetTrainerDPUFast(setup.plans.plans, CONFIGURATION, 0, setup.dataset, torch.device("cpu"))
    trainer.initialize()
    if student.start:
        trainer.student.load_state_dict(_fitted(folder.with_name(student.start)).networks["0"].state_dict())
    train(trainer, None)


def _fitted(folder: Path) -> TrainedModel:
    return TrainedModel.load(locate(next(folder.glob("results/*/nnUNetTrainer*"))))


def _split(folder: Path) -> Split:
    """With the torso: the abdomen is so short that it would be refused as unlike training."""
    split = RawDataset.open(folder / "raw" / DATASET, _setup(folder)).split("0")
    return Split([*split.training, *find_cases(folder.with_name("scan") / "nifti", 1)], split.validation, split.labels)


def int8(folder: Path) -> None:
    export_model(_fitted(folder), folder / "int8.onnx", _split(folder), precision="int8")


def export(folder: Path) -> None:
    """In fp32, which export chooses anyway when some class is in no validation case."""
    setup = _setup(folder)
    if STUDENTS[folder.name].steps:
        model, split = _fitted(folder), _split(folder)
    else:
        torch.manual_seed(0)
        plan = nnUNetTrainerDPUFast.plan(setup)[1]
        network = DPUNet(plan.network, 1, len(setup.heads)).eval().requires_grad_(False)
        for name, parameter in network.named_parameters():  # Unlike torch's own start, these let the scan show.
            if parameter.ndim > 1:
                torch.nn.init.kaiming_normal_(parameter)
            elif name.endswith("bias"):
                parameter.zero_()
        model, split = TrainedModel(setup, {"0": network}, "untrained", (), leaked=False), None
    export_model(model, folder / "model.onnx", split, precision="fp32")


if __name__ == "__main__":
    path = Path(sys.argv[2]).absolute()
    os.environ.update({f"nnUNet_{kind}": str(path / kind) for kind in ("raw", "preprocessed", "results")})
    {"scan": scan, "unet": unet, "fit": fit, "export": export, "int8": int8}[sys.argv[1]](path)
