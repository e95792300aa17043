"""What we need of nnU-Net's dataset.json and plans.json, checked before any work is done."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from nnunet_dpu.errors import DPUError
from nnunet_dpu.files import read_json

_Step = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Axes = Annotated[list[Literal[0, 1, 2]], Field(min_length=3, max_length=3)]


class _Dataset(BaseModel):
    labels: dict[str, NonNegativeInt | Annotated[list[NonNegativeInt], Field(min_length=1)]]
    channel_names: dict[int, str] = Field(validation_alias=AliasChoices("channel_names", "modality"), min_length=1)
    file_ending: str
    regions_class_order: list[NonNegativeInt] | None = None


class _Plans(BaseModel):
    dataset_name: str
    plans_name: str
    image_reader_writer: str
    original_median_spacing_after_transp: list[_Step] = Field(min_length=3, max_length=3)
    transpose_forward: _Axes
    transpose_backward: _Axes
    configurations: dict[str, dict[str, Any]]
    label_manager: str = "LabelManager"


class _Architecture(BaseModel):
    network_class_name: str
    arch_kwargs: dict[str, Any]
    imported: list[str] = Field(alias="_kw_requires_import")


class _Configuration(BaseModel):
    data_identifier: str
    preprocessor_name: str
    batch_size: PositiveInt
    batch_dice: bool
    patch_size: list[PositiveInt] = Field(min_length=2, max_length=3)
    spacing: list[_Step]
    normalization_schemes: list[str]
    use_mask_for_norm: list[bool]
    resampling_fn_data: str
    resampling_fn_data_kwargs: dict[str, Any]
    resampling_fn_seg: str
    resampling_fn_seg_kwargs: dict[str, Any]
    resampling_fn_probabilities: str
    resampling_fn_probabilities_kwargs: dict[str, Any]
    architecture: _Architecture


class _Intensities(BaseModel):
    mean: float
    std: float
    percentile_00_5: float
    percentile_99_5: float


def read_dataset_json(file: Path) -> dict[str, Any]:
    """A dataset.json, as `check_dataset` returns it."""
    return check_dataset(read_json(file), file)


def check_dataset(content: Any, file: object) -> dict[str, Any]:
    """The content of a dataset.json, with labels such as "1" as numbers. Errors name `file` and the key."""
    given = content.get("labels") if isinstance(content, dict) else None
    if isinstance(given, dict) and given and all(str(key).isdigit() for key in given):
        raise DPUError(
            f'{file}: "labels" go from number to name, as in the Decathlon and nnU-Net v1. '
            'Write them as {"background": 0, "liver": 1}, or run nnUNetv2_convert_MSD_dataset.'
        )
    dataset = _parse(_Dataset, content, file, strict=False)
    if sorted(dataset.channel_names) != list(range(len(dataset.channel_names))):
        raise DPUError(f'{file}: "channel_names" must count from 0 with no gap. Got {list(dataset.channel_names)}.')
    if dataset.labels.get("background") != 0:
        raise DPUError(f'{file}: "labels" must hold "background": 0.')
    heads = [v if isinstance(v, list) else [v] for name, v in dataset.labels.items() if name != "ignore"]
    values, regions = sorted({label for head in heads for label in head}), sum(map(any, heads))
    if max(map(len, heads)) > 1:
        if len(dataset.regions_class_order or ()) != regions:
            raise DPUError(f'{file}: "regions_class_order" must give a label for each of the {regions} regions.')
    elif values != list(range(max(len(values), 2))):
        raise DPUError(f'{file}: "labels" must count 0, 1 and so on, with no gap. Got {values}.')
    if dataset.labels.get("ignore", values[-1] + 1) != values[-1] + 1:
        raise DPUError(f'{file}: "ignore" in "labels" must be {values[-1] + 1}, one above the highest label.')
    return content | dataset.model_dump(include={"labels", "regions_class_order"}, exclude_unset=True)


def check_plans(content: Any, name: str, channels: int, file: object) -> PlansManager:
    """Plans whose configuration `name` is whole, for that many channels. Errors name `file` and the key."""
    known = _parse(_Plans, content, file)
    if len(set(known.transpose_forward)) != 3:
        raise DPUError(f'{file}: "transpose_forward" must hold each axis once. Got {known.transpose_forward}.')
    if name not in known.configurations:
        raise DPUError(f'{file}: "configurations" lacks "{name}", which the checkpoint was trained with.')
    plans, where = PlansManager(content), f"{file}, configuration {name}"
    if "label_manager" in content and plans.label_manager_class is None:
        raise DPUError(f'{file}: the "label_manager" {known.label_manager} is not installed.')
    with _naming(where):  # nnU-Net resolves inheritance here, and converts plans of the old format.
        resolved = plans.get_configuration(name).configuration
    configuration = _parse(_Configuration, resolved, where)
    if len(configuration.spacing) != len(configuration.patch_size):
        raise DPUError(f'{where}: "spacing" and "patch_size" must have the same number of axes.')
    for key in ("normalization_schemes", "use_mask_for_norm"):
        if len(resolved[key]) < channels:
            raise DPUError(f'{where}: "{key}" needs an entry for each of the {channels} channels in dataset.json.')
    for key in ("strides", *configuration.architecture.imported):
        if key not in configuration.architecture.arch_kwargs:
            raise DPUError(f'{where}: "{key}" is missing from "arch_kwargs".')
    for channel, scheme in enumerate(configuration.normalization_schemes):
        if scheme == "CTNormalization":
            where = f'{file}, channel {channel} of "foreground_intensity_properties_per_channel"'
            with _naming(where):
                intensities = plans.foreground_intensity_properties_per_channel[str(channel)]
            _parse(_Intensities, intensities, where)
    return plans


def _parse[Schema: BaseModel](schema: type[Schema], content: Any, where: object, *, strict: bool = True) -> Schema:
    if not isinstance(content, dict):
        raise DPUError(f"{where} must hold a JSON object.")
    try:
        return schema.model_validate(content, strict=strict)
    except ValidationError as error:
        faults: dict[str, str] = {}
        for each in error.errors():
            key = ".".join(str(part) for part in each["loc"][:2] if isinstance(part, str))
            fault = "is missing" if each["type"] == "missing" else f"has {each['input']!r:.60} ({each['msg']})"
            faults.setdefault(key, f'"{key}" {fault}')
        raise DPUError(f"{where}: {'; '.join(list(faults.values())[:5])}.") from None


@contextmanager
def _naming(where: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        hint = '"architecture"' if error.args[0] == "UNet_class_name" else f'"{error.args[0]}"'
        raise DPUError(f"{where}: {hint} is missing.") from None
    except (RuntimeError, ValueError, TypeError) as error:
        raise DPUError(f"{where}: {error}") from error
