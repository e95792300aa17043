"""Tiny datasets, plans and models."""

from copy import deepcopy
from pathlib import Path

import nibabel
import numpy as np
import onnx
import SimpleITK
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_dpu.cli.main import main
from nnunet_dpu.datasets.phantom import phantom
from nnunet_dpu.export.graph import pack
from nnunet_dpu.files import write_json
from nnunet_dpu.runtime.cases import find_cases
from nnunet_dpu.trained.description import describe
from nnunet_dpu.trained.model import Setup, TrainedModel
from nnunet_dpu.trainers import variants

CPU = DEVICE = torch.device("cpu")
DATASET = "Dataset001_Toy"
CLASSES = {"background": 0, "RV": 1, "MYO": 2, "LV": 3}
REGIONS = {"background": 0, "heart": [1, 2, 3], "left": [2, 3], "pool": 3}
SHORT = {
    "epochs": 2,
    "iterations_per_epoch": 3,
    "val_iterations_per_epoch": 1,
    "width": 10,
    "strided_stem": True,
}
LPS = np.diag([-1.5, -1.5, 8, 1])


def cli(*arguments):
    return main([str(argument) for argument in arguments])


def make_setup(*, dimensions=2, channels=1, labels=CLASSES, residual=False, name=None, plans=None, **configuration):
    """Plans in nnU-Net's format. In 3D the patch, kernels and strides are anisotropic."""
    flat = dimensions == 2
    kind = "ResidualEncoderUNet" if residual else "PlainConvUNet"
    network = {
        "n_stages": 4,
        "features_per_stage": [8, 8, 16, 16],
        "conv_op": f"torch.nn.modules.conv.Conv{dimensions}d",
        "kernel_sizes": [[3, 3]] * 4 if flat else [[1, 3, 3], [1, 3, 3], [3, 3, 3], [3, 3, 3]],
        "strides": [[1, 1], [2, 2], [2, 2], [2, 2]] if flat else [[1, 1, 1], [1, 2, 2], [1, 2, 2], [2, 2, 2]],
        "n_blocks_per_stage" if residual else "n_conv_per_stage": [1] * 4,
        "n_conv_per_stage_decoder": [1] * 3,
        "conv_bias": True,
        "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{dimensions}d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "dropout_op": None,
        "dropout_op_kwargs": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    name = name or ("2d" if flat else "3d_fullres")
    entry = {
        "data_identifier": f"nnUNetPlans_{name}",
        "preprocessor_name": "DefaultPreprocessor",
        "batch_size": 2,
        "batch_dice": flat,
        "patch_size": [4, 32, 32][-dimensions:],
        "spacing": [8.0, 1.6, 1.6][-dimensions:],
        "normalization_schemes": ["ZScoreNormalization"] * channels,
        "use_mask_for_norm": [False] * channels,
        "architecture": {
            "network_class_name": f"dynamic_network_architectures.architectures.unet.{kind}",
            "arch_kwargs": network,
            "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
        },
    }
    for what, order in {"data": 3, "seg": 1, "probabilities": 1}.items():
        entry[f"resampling_fn_{what}"] = "resample_data_or_seg_to_shape"
        options = {"is_seg": what == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        entry[f"resampling_fn_{what}_kwargs"] = options
    intensities = {"mean": 300.0, "std": 120.0, "percentile_00_5": 40.0, "percentile_99_5": 600.0}
    whole = {
        "dataset_name": DATASET,
        "plans_name": "nnUNetPlans",
        "original_median_spacing_after_transp": [8.0, 1.5, 1.5],
        "image_reader_writer": "SimpleITKIO",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "label_manager": "LabelManager",
        "configurations": {name: entry | configuration},
        "foreground_intensity_properties_per_channel": {str(index): intensities for index in range(channels)},
    } | (plans or {})
    dataset = {
        "channel_names": {str(index): f"T{index + 1}" for index in range(channels)},
        "labels": labels,
        "numTraining": 6,
        "file_ending": ".png" if whole["image_reader_writer"] == "NaturalImage2DIO" else ".nii.gz",
        "regions_class_order": [1, 2, 3] if "heart" in labels else None,
    }
    return Setup(PlansManager(whole), name, dataset)


PICTURES = {
    "plans": {"image_reader_writer": "NaturalImage2DIO", "original_median_spacing_after_transp": [999, 1, 1]},
    "spacing": [1, 1],
}


def toy_spec(setup, **changes):
    model = TrainedModel(setup, {"0": torch.nn.Identity()}, "nnUNetTrainer", (0, 1), leaked=False)
    spec = describe(model, "LPS")
    about = spec.about | {"parameters": 1, "macs": 1, "precision": "fp32", "precision_reason": "toy"}
    return type(spec)(**vars(spec) | {"about": about} | changes)


def toy_model(path, *, shift=0.0, changes=None, **options):
    """One convolution that sorts voxels by brightness, lopsidedly, so that a scan turned wrongly gets another mask."""
    spec = toy_spec(make_setup(**options), **{"stride": [1] * options.get("dimensions", 2)} | (changes or {}))
    axes, channels = len(spec.patch), len(spec.channels)
    kernel = np.zeros((channels, *[3] * axes), np.float32)
    kernel[:, *[1] * axes], kernel[0, *[0] * (axes - 1), 1] = 0.6 / channels, 0.4
    slopes, biases = np.array([0, 1, -1, 2], np.float32), np.array([0, -1 - shift, -0.9, -3], np.float32)
    weights = [
        onnx.numpy_helper.from_array(np.multiply.outer(slopes, kernel), "w"),
        onnx.numpy_helper.from_array(biases, "b"),
    ]
    ends = [[onnx.helper.make_tensor_value_info(name, 1, [None] * (axes + 2))] for name in ("image", "logits")]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Conv", ["image", "w", "b"], ["logits"], pads=[1] * 2 * axes)], "toy", *ends, weights
    )
    path.write_bytes(pack(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)]), spec))
    return path


def heart(seed=0, shape=(40, 34, 5)):
    return phantom(np.random.default_rng(seed), shape)


def save(path, voxels, affine=LPS):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels, affine), path)
    return path


def load(path):
    return np.asarray(nibabel.load(path).dataobj)


def read(path):
    return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path))


def stock_predictor(folder, folds=(0,), *, mirror=False):
    predictor = nnUNetPredictor(use_mirroring=mirror, device=CPU, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(folder), folds)
    return predictor


class Workspace:
    """Six cases in two folds."""

    def __init__(self, root, **options):
        self.root, self.setup = root, make_setup(**options)
        self.raw, self.preprocessed, self.results = (
            root / kind / DATASET for kind in ("raw", "preprocessed", "results")
        )
        ending, names = self.setup.dataset["file_ending"], [f"case{index}" for index in range(6)]
        for folder in (self.raw / "imagesTr", self.raw / "labelsTr", self.preprocessed / "gt_segmentations"):
            folder.mkdir(parents=True)
        for seed, name in enumerate(names):
            image, labels = heart(seed)
            if "ignore" in self.setup.dataset["labels"]:
                labels[:, :12] = self.setup.dataset["labels"]["ignore"]
            files = {
                folder / f"{name}{ending}": labels
                for folder in (self.raw / "labelsTr", self.preprocessed / "gt_segmentations")
            }
            if ending == ".png":
                files = dict.fromkeys(files, labels[..., 0])
                files[self.raw / "imagesTr" / f"{name}_0000.png"] = (image[..., :3] // 4).astype(np.uint8)
            else:
                files |= {
                    self.raw / "imagesTr" / f"{name}_{c:04d}.nii.gz": image + 50 * c
                    for c in range(len(self.setup.channels))
                }
            for file, voxels in files.items():
                if ending == ".png":
                    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(voxels, voxels.ndim == 3), file)
                else:
                    save(file, voxels)
        self.cases = find_cases(self.raw / "imagesTr", len(self.setup.channels))
        (stored := self.preprocessed / self.setup.configuration.data_identifier).mkdir()
        for case in self.cases:
            files = list(map(str, case.files)), str(self.raw / "labelsTr" / f"{case.name}{ending}")
            DefaultPreprocessor(False).run_case_save(
                str(stored / case.name), *files, self.setup.plans, self.setup.configuration, self.setup.dataset
            )
        splits = [{"train": names[2:], "val": names[:2]}, {"train": names[:4], "val": names[4:]}]
        for name, content in {
            "dataset": self.setup.dataset,
            "nnUNetPlans": self.plans(),
            "splits_final": splits,
            "dataset_fingerprint": {},
        }.items():
            write_json(self.preprocessed / f"{name}.json", content)
        write_json(self.raw / "dataset.json", self.setup.dataset)

    def plans(self, **settings):
        plans = deepcopy(self.setup.plans.plans)
        plans["configurations"][self.setup.configuration_name]["dpu"] = SHORT | settings
        return plans

    def teacher(self, fold=0, *, trainer="nnUNetTrainer", mirror=(0, 1), setup=None, seed=0, supervised=True):
        """An untrained stock model, saved as nnU-Net saves one. Returns its folder."""
        setup = setup or self.setup
        torch.manual_seed(seed)
        network = nnUNetTrainer.build_network_architecture(
            setup.plans, setup.configuration, len(setup.channels), len(setup.heads)
        )
        for head in network.decoder.seg_layers[1:] if supervised else []:
            torch.nn.init.normal_(head.bias, std=0.1)
        folder = self.results / f"{trainer}__nnUNetPlans__{setup.configuration_name}"
        (folder / f"fold_{fold}").mkdir(parents=True, exist_ok=True)
        arguments = {
            "plans": setup.plans.plans,
            "configuration": setup.configuration_name,
            "fold": fold,
            "dataset_json": setup.dataset,
            "device": CPU,
        }
        checkpoint = {
            "network_weights": network.state_dict(),
            "trainer_name": trainer,
            "inference_allowed_mirroring_axes": mirror,
            "init_args": arguments,
            "logging": {
                "train_losses": [np.float32(0.5), np.array(0.25)],
                "lrs": [np.float64(0.01)],
                "name": np.str_("2d"),
            },
        }
        torch.save(checkpoint, folder / f"fold_{fold}" / "checkpoint_final.pth")
        write_json(folder / "plans.json", setup.plans.plans)
        write_json(folder / "dataset.json", setup.dataset)
        return folder

    def trainer(self, name="DPUFastMAVKD", fold=0, **settings):
        kind = getattr(variants, f"nnUNetTrainer{name}")
        trainer = kind(self.plans(**settings), self.setup.configuration_name, fold, self.setup.dataset, DEVICE)
        # nnU-Net's plot takes longer than these trainings.
        trainer.logger.plot_progress_png = lambda folder: Path(folder, "progress.png").touch()
        return trainer

    def train(self, name="DPUFastMAVKD", fold=0, **settings):
        trainer = self.trainer(name, fold, **settings)
        trainer.run_training()
        return trainer
