"""A trained nnU-Net model, rebuilt from its own plans."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from nnunet_dpu.architectures.dpunet import DPUNet
from nnunet_dpu.architectures.spec import NetworkSpec
from nnunet_dpu.errors import DPUError, differences
from nnunet_dpu.trained.builders import plans_builder, refuse_code, trainers_builder
from nnunet_dpu.trained.checkpoint import FORMAT_VERSION
from nnunet_dpu.trained.location import Location
from nnunet_dpu.trained.schema import check_dataset, check_plans

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    """The plans, configuration and dataset that decide what a network sees and answers."""

    plans: PlansManager
    configuration_name: str
    dataset: dict[str, Any]

    @property
    def configuration(self) -> ConfigurationManager:
        return self.plans.get_configuration(self.configuration_name)

    @property
    def labels(self) -> LabelManager:
        return self.plans.get_label_manager(self.dataset)

    @property
    def channels(self) -> list[str]:
        names = self.dataset.get("channel_names") or self.dataset["modality"]
        return [names[key] for key in sorted(names, key=int)]

    @property
    def heads(self) -> list[list[int]]:
        """The labels that each output channel stands for."""
        heads = self.labels.foreground_regions if self.labels.has_regions else self.labels.all_labels
        return [[int(label) for label in (head if isinstance(head, tuple | list) else [head])] for head in heads]

    def intensities(self, channel: int) -> dict[str, float]:
        """The dataset statistics that a channel's normalisation uses; most schemes use none."""
        if self.configuration.normalization_schemes[channel] != "CTNormalization":
            return {}
        known = self.plans.foreground_intensity_properties_per_channel[str(channel)]
        return {key: known[key] for key in ("mean", "std", "percentile_00_5", "percentile_99_5")}

    def describe(self) -> dict[str, Any]:
        """Everything on which two networks must agree to share their inputs and outputs."""
        configuration, channels = self.configuration, range(len(self.configuration.normalization_schemes))
        labels = {name.lower(): np.array(value, int).tolist() for name, value in self.dataset["labels"].items()}
        return {
            "dimensions": len(configuration.patch_size),
            "spacing": [round(step, 4) for step in configuration.spacing],
            "normalisation": list(configuration.normalization_schemes),
            "normalisation mask": list(configuration.use_mask_for_norm),
            "CT intensities": [round(v, 2) for c in channels for v in self.intensities(c).values()],
            "axis transposition": list(self.plans.transpose_forward),
            "reorients scans": self.plans.plans["image_reader_writer"].endswith("WithReorient"),
            "channels": [name.lower() for name in self.channels],
            "labels": {name: value for name, value in labels.items() if name != "ignore"},
            "regions": self.heads if self.labels.has_regions else None,
        }

    def refuse_cascade(self) -> None:
        """The second stage of a cascade needs the first stage's mask as an input, which we do not provide."""
        if self.configuration.previous_stage_name is not None:
            raise DPUError(
                f"{self.configuration_name} is a cascade, which is not supported. Use 3d_fullres or 3d_lowres."
            )


@dataclass(frozen=True)
class TrainedModel:
    """One or more folds of a model, frozen, in fp32 on the CPU, with deep supervision off.

    Attributes:
        leaked: Whether it, or its own teacher, has seen the validation cases.
    """

    setup: Setup
    networks: Mapping[str, nn.Module]
    trainer: str
    mirror_axes: tuple[int, ...]
    leaked: bool

    @classmethod
    def load(cls, location: Location) -> TrainedModel:
        """Open every fold of `location`."""
        networks: dict[str, nn.Module] = {}
        for fold in location.checkpoints:
            checkpoint = location.load(fold)
            setup = read_setup(location, checkpoint)
            networks[fold] = _network(setup, checkpoint, location, quiet=bool(networks)).eval().requires_grad_(False)
        mirror_axes = tuple(checkpoint.get("inference_allowed_mirroring_axes") or ())
        return cls(
            setup, networks, checkpoint["trainer_name"], mirror_axes, checkpoint.get("dpu", {}).get("leaked", False)
        )

    def marked(self, leaked: bool) -> TrainedModel:
        """The same model, marked if it has seen the cases that its student validates on."""
        return replace(self, leaked=self.leaked or leaked)

    def digest(self) -> str:
        """A hash of the weights, which identifies the model wherever it is stored."""
        digest = hashlib.sha256()
        for network in self.networks.values():
            for tensor in network.state_dict().values():
                digest.update(tensor.cpu().contiguous().numpy().tobytes())
        return digest.hexdigest()


def read_setup(location: Location, checkpoint: dict[str, Any]) -> Setup:
    """The folder's plans, as nnU-Net's predictor reads them; for a lone checkpoint, the copy that it carries."""
    arguments = checkpoint["init_args"]

    def content(name: str, key: str) -> tuple[Any, object]:
        if (found := location.read_json(name)) is not None:
            return found, location.folder / name
        if not arguments.get(key):
            raise DPUError(f"{location.folder} lacks {name}. Copy the whole model folder.")
        return arguments[key], f"The {name} inside the checkpoint in {location.folder}"

    dataset, (plans, file) = check_dataset(*content("dataset.json", "dataset_json")), content("plans.json", "plans")
    name, channels = arguments["configuration"], len(dataset.get("channel_names") or dataset["modality"])
    setup = Setup(check_plans(plans, name, channels, file), name, dataset)
    setup.refuse_cascade()
    return setup


def build_student(configuration: ConfigurationManager, channels: int, classes: int, deep_supervision: bool) -> DPUNet:
    """The student that a results folder's plans describe."""
    stored = dict(configuration.configuration.get("dpu_architecture", {}))
    if not stored:
        raise DPUError("These plans hold no dpu_architecture. Use the plans.json that the training wrote.")
    if stored.pop("version") > FORMAT_VERSION:
        raise DPUError("This model was trained by a newer nnunet-dpu. Upgrade this one.")
    return DPUNet(NetworkSpec(**stored), channels, classes, deep_supervision=deep_supervision)


def _network(setup: Setup, checkpoint: dict[str, Any], location: Location, *, quiet: bool) -> nn.Module:
    """Built as its trainer builds it or, if that is not installed, as the plans say. Every weight must fit."""
    trainer, configuration, folder = checkpoint["trainer_name"], setup.configuration, location.folder
    absent = f"{folder} was trained by {trainer}, which is not installed"
    if checkpoint.get("dpu", {}).get("our_network"):
        build: Any = partial(build_student, configuration)
    else:
        refuse_code(configuration, folder)
        build = trainers_builder(trainer, setup.plans, configuration)
    if build is None and "dpu" in checkpoint:
        raise DPUError(f"{absent}. Add its folder to nnUNet_extTrainer.")
    try:
        with torch.random.fork_rng(devices=[]):
            network = (build or plans_builder(configuration))(
                len(setup.channels), setup.labels.num_segmentation_heads, False
            )
        network.load_state_dict(checkpoint["network_weights"])
    except ImportError as error:
        name = configuration.network_arch_class_name
        raise DPUError(f"{folder} needs the network {name}, which is not installed.") from error
    except KeyError as error:
        key = "dpu_architecture" if "dpu" in checkpoint else "architecture"
        raise DPUError(f'The plans.json of {folder}: {error} is missing from "{key}", or not valid there.') from error
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError, AttributeError) as error:
        cause = " ".join(str(error).split())[:300] + _edits(setup, checkpoint)
        if build is None:
            raise DPUError(
                f"{absent}, and its weights do not fit the network in its plans.json. "
                f"Add the trainer's folder to nnUNet_extTrainer.\n{cause}"
            ) from error
        raise DPUError(f"The weights in {folder} do not fit its plans.json and dataset.json: {cause}") from error
    if build is None and not quiet:
        logger.warning(
            "%s. Its weights fit the network in its plans, so that is used. If the trainer changes the forward pass, "
            "add its folder to nnUNet_extTrainer.",
            absent,
        )
    return network


def _edits(setup: Setup, checkpoint: dict[str, Any]) -> str:
    """Where the folder's files differ from the copies in the checkpoint, in what shapes the network."""

    def shaping(side: Setup) -> dict[str, Any]:
        return {"channel_names": side.channels, "labels": side.heads, **side.configuration.network_arch_init_kwargs}

    arguments = checkpoint["init_args"]
    try:
        trained = shaping(Setup(PlansManager(arguments["plans"]), setup.configuration_name, arguments["dataset_json"]))
    except LookupError, TypeError, RuntimeError:  # Published checkpoints are often stripped of them.
        return ""
    return differences(trained, shaping(setup), ("trained with", "now"))
