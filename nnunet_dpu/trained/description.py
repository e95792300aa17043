"""Putting a model's plans into the runtime's terms, and refusing what the runtime cannot reproduce."""

from typing import Any

import numpy as np

from nnunet_dpu.architectures.dpunet import DPUNet
from nnunet_dpu.errors import DPUError
from nnunet_dpu.runtime.preparation import SCHEMES
from nnunet_dpu.runtime.spec import ModelSpec
from nnunet_dpu.trained.model import TrainedModel

_READERS: dict[str, Any] = {
    "SimpleITKIO": "itk",
    "SimpleITKIOWithReorient": "itk",
    "NibabelIO": "nibabel",
    "NibabelIOWithReorient": "nibabel",
    "Tiff3DIO": "itk",
    "NaturalImage2DIO": "pixels",
}


def describe(model: TrainedModel, orientation: str | None) -> ModelSpec:
    """The model's spec. `orientation` is that of its training files."""
    setup, network = model.setup, next(iter(model.networks.values()))
    plans, configuration, labels = setup.plans.plans, setup.configuration.configuration, setup.labels
    _require("image reader", plans["image_reader_writer"], list(_READERS))
    _require("label manager", plans.get("label_manager", "LabelManager"), ["LabelManager"])
    _require("preprocessor", configuration["preprocessor_name"], ["DefaultPreprocessor"])
    channels = []
    for index, (name, scheme) in enumerate(zip(setup.channels, configuration["normalization_schemes"])):
        _require("normalisation", scheme, list(SCHEMES))
        use_mask = bool(configuration["use_mask_for_norm"][index])
        channels.append({"name": name, "scheme": scheme, "use_mask": use_mask, "intensities": setup.intensities(index)})
    order = labels.regions_class_order if labels.has_regions else range(labels.num_segmentation_heads)
    reorients = plans["image_reader_writer"].endswith("WithReorient")
    return ModelSpec(
        channels=channels,
        labels=setup.dataset["labels"],
        head_labels=[int(label) for label in order],
        regions=labels.has_regions,
        reader=_READERS[plans["image_reader_writer"]],
        reorients=reorients,
        orientation="RAS" if reorients else orientation,
        transpose=plans["transpose_forward"],
        native_spacing=plans["original_median_spacing_after_transp"],
        spacing=configuration["spacing"],
        image_resampling=_resampling(configuration, "resampling_fn_data", [0, 1, 3]),
        logit_resampling=_resampling(configuration, "resampling_fn_probabilities", [0, 1]),
        patch=configuration["patch_size"],
        stride=np.prod(network.spec.strides, 0).tolist() if isinstance(network, DPUNet) else None,
        mirror_axes=list(model.mirror_axes),
        about={"trainer": model.trainer, "configuration": setup.configuration_name, "folds": list(model.networks)}
        | ({"validation": "Dice is leaked, since the teacher trained on the validation cases"} if model.leaked else {}),
    )


def _resampling(configuration: dict[str, Any], key: str, orders: list[int]) -> dict[str, Any]:
    _require(key, configuration[key], ["resample_data_or_seg_to_shape"])
    options = {"is_seg": False, "order": 3, "order_z": 0, "force_separate_z": False} | configuration[f"{key}_kwargs"]
    _require(f"{key} is_seg", options.pop("is_seg"), [False])
    _require(f"{key} order", options["order"], orders)
    _require(f"{key} order_z", options["order_z"], orders)
    for option in options:
        _require(f"{key} option", option, ["order", "order_z", "force_separate_z"])
    return options


def _require(what: str, value: object, supported: list[Any]) -> None:
    if value not in supported:
        raise DPUError(
            f"The runtime cannot reproduce the {what} {value}. It supports: {', '.join(map(str, supported))}."
        )
