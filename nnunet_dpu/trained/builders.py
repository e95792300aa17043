"""Finding the function that builds a trained model's network."""

import contextlib
import inspect
import io
import pydoc
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import nnunetv2
from nnunetv2.utilities.find_class_by_name import recursive_find_python_class
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import nn

from nnunet_dpu.errors import DPUError

Builder = Callable[[int, int, bool], nn.Module]
"""From the numbers of channels and heads, and whether deep supervision is on."""

_VARIANTS = "training", "nnUNetTrainer", "variants"


def refuse_code(configuration: ConfigurationManager, folder: object) -> None:
    """Plans name what is imported and called, so they may name only network layers."""
    name, options, imported = _architecture(configuration)
    for dotted in filter(None, [name, *(options[key] for key in imported)]):
        found = pydoc.locate(str(dotted))
        if found is None and dotted != name:  # nnU-Net would leave the layer out, and the weights might still fit.
            raise DPUError(f"The plans.json of {folder} names the layer {dotted}, which is not installed.")
        if found is not None and not (isinstance(found, type) and issubclass(found, nn.Module)):
            raise DPUError(f"The plans of {folder} were refused: {dotted} is code, not a network layer.")


def plans_builder(configuration: ConfigurationManager) -> Builder:
    """What nnU-Net's own trainer builds, less the initialisation that loading would overwrite."""
    architecture = _architecture(configuration)
    return lambda channels, heads, supervised: get_network_from_plans(*architecture, channels, heads, False, supervised)


def trainers_builder(name: str, plans: PlansManager, configuration: ConfigurationManager) -> Builder | None:
    """The builder of the trainer `name`, or None if that is not installed."""
    if name == "nnUNetTrainer":  # Importing it takes seconds.
        return plans_builder(configuration)
    if (trainer := _find_trainer(name)) is None:
        return None
    build = trainer.build_network_architecture
    if "plans_manager" in inspect.signature(build).parameters:
        return partial(build, plans, configuration)
    return partial(build, *_architecture(configuration))


def _architecture(configuration: ConfigurationManager) -> tuple[str, dict[str, Any], list[str]]:
    return (
        configuration.network_arch_class_name,
        configuration.network_arch_init_kwargs,
        configuration.network_arch_init_kwargs_req_import,
    )


def _find_trainer(name: str) -> Any:
    """The variants come first, since nnU-Net's own search imports Primus and timm before it reaches them."""
    variants = str(Path(nnunetv2.__path__[0], *_VARIANTS))
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            found = recursive_find_python_class(variants, name, ".".join(["nnunetv2", *_VARIANTS]))
            return found or recursive_find_trainer_class_by_name(name)
    except (RuntimeError, ImportError) as error:
        if "Could not find requested nnunet trainer" in str(error):
            return None
        raise DPUError(f"The search for the trainer {name} met a module that cannot be imported: {error}") from error
