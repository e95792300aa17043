"""The model file: ordinary ONNX, whose metadata holds all that the pipeline needs. See `docs/deploying.md`."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypedDict

from isal.isal_zlib import crc32

from nnunet_dpu.errors import DPUError

FORMAT_VERSION = 2
METADATA_KEY = "nnunet_dpu"
CPU_GRAPH_KEY = "nnunet_dpu_cpu"
"""The metadata entry of a 3D student's graph for the CPU: another ONNX model, in base 64."""
UNSEALED = "nnunet-dpu model, crc32 00000000"
"""The ONNX `doc_string`, which comes before the weights in the file. `seal` fills in the checksum."""


class TrainingRange(TypedDict):
    """What the training scans were like. Each range is [least, most], or None if unknown.

    Attributes:
        cases: How many scans the spacing and extent come from. With 0, they are the plans' median spacing and the
            patch's extent, which a typical scan reaches or exceeds.
        spacing: A range for each of the network's three axes, in millimetres.
        extent: The same for the size of the whole scan.
        intensity: For each channel, what is known of three ranges, in which None is no limit. `low` and `high` are a
            scan's 0.5th and 99.5th percentiles, in standard deviations if the model ignores the scale. `correlation`
            is that of neighbouring voxels.
        volumes: A range for each structure, by name: millilitres a frame, or pixels for pictures. Empty without labels.
        foreground: The same for all structures together.
    """

    cases: int
    spacing: list[list[float] | None]
    extent: list[list[float] | None]
    intensity: list[dict[str, list[Any]]]
    volumes: dict[str, list[float]]
    foreground: list[float] | None


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """What a network expects and answers. Per-axis values are in the network's axis order.

    Attributes:
        channels: Each input channel's `name`, normalisation `scheme`, `use_mask` and CT `intensities`.
        labels: nnU-Net's names for the labels or regions.
        head_labels: The label that each output channel writes into the mask.
        regions: Whether the outputs are sigmoids, painted in order, and not one softmax.
        reader: How nnU-Net read the training files: `itk`, `nibabel`, or `pixels` for images without spacing.
        reorients: Whether that reader turned every file to RAS, as nnU-Net's `...WithReorient` readers do.
        orientation: Where the training files' first, second and third axes point, such as `LPS`; None if unknown.
        transpose: The network's axes, as indices into nnU-Net's (z, y, x).
        native_spacing: The training scans' median spacing.
        spacing: The network's spacing. A 2D network has none along the slice axis.
        image_resampling: nnU-Net's `order`, `order_z` and `force_separate_z` for the image.
        logit_resampling: The same for the logits.
        stride: The multiple of which the input size must be, or None if it must be the patch.
        about: Facts for people, which prediction does not use.
        trained_on: What each scan is compared with. With None, nothing is compared.
        keep_largest: Sets of labels. In this order, each loses all but its largest connected component.
    """

    channels: list[dict[str, Any]]
    labels: dict[str, int | list[int]]
    head_labels: list[int]
    regions: bool
    reader: Literal["itk", "nibabel", "pixels"]
    reorients: bool
    orientation: str | None
    transpose: list[int]
    native_spacing: list[float]
    spacing: list[float]
    image_resampling: dict[str, Any]
    logit_resampling: dict[str, Any]
    patch: list[int]
    stride: list[int] | None
    mirror_axes: list[int]
    about: dict[str, Any]
    trained_on: TrainingRange | None = None
    keep_largest: list[list[int]] = field(default_factory=list)

    def planned_range(self) -> TrainingRange:
        """As much of the training range as nnU-Net's plans tell."""
        spacing: list[list[float] | None] = [[step, step] for step in self.native_spacing]
        if self.native_spacing[0] > 100 * max(self.native_spacing[1:]):  # nnU-Net's stand-in for flat images.
            spacing[0] = None
        extent = [None, *([size * step] * 2 for size, step in zip(self.patch, self.spacing))][-3:]
        # A scan in Hounsfield units spans at least the darker half of what the structures in it do.
        intensity: list[dict[str, list[Any]]] = [
            {"low": [None, known["percentile_00_5"]], "high": [known["mean"], None]}
            if known and known["percentile_00_5"] < 0
            else {}
            for known in (channel["intensities"] for channel in self.channels)
        ]
        return TrainingRange(cases=0, spacing=spacing, extent=extent, intensity=intensity, volumes={}, foreground=None)

    def to_json(self) -> str:
        """The metadata value."""
        return json.dumps({"version": FORMAT_VERSION, **vars(self)})

    @classmethod
    def from_json(cls, text: str, name: object) -> ModelSpec:
        """Parse the metadata value of the file `name`."""
        fields = json.loads(text)
        if (version := fields.pop("version")) > FORMAT_VERSION:
            raise DPUError(
                f"{name} has format {version}, and this nnunet-dpu reads up to {FORMAT_VERSION}. Upgrade it."
            )
        return _from_format_1(fields) if version == 1 else cls(**fields)


def _from_format_1(fields: dict[str, Any]) -> ModelSpec:
    # Format 1 says RAS both for a reorienting reader and for files that lay so. nnU-Net picks SimpleITKIO by itself,
    # whereas nibabel is asked for, and nearly always in order to reorient.
    spec = ModelSpec(**fields, reorients=fields["reader"] == "nibabel" and fields["orientation"] == "RAS")
    return replace(spec, trained_on=spec.planned_range())


def seal(model: bytes) -> bytes:
    """Write the checksum into a serialised model."""
    return model.replace(UNSEALED.encode(), f"{UNSEALED[:-8]}{crc32(model):08x}".encode(), 1)


def read_model(path: Path) -> bytes:
    """The bytes of a model file, if it is ours and whole."""
    if not path.is_file():
        raise DPUError(f"{path} is not a file. Make a model file with `nnunet-dpu export`.")
    model = path.read_bytes()
    mark = re.search(UNSEALED[:-8].encode() + b"([0-9a-f]{8})", model[:512])
    if mark is None:
        raise DPUError(f"{path} is not an nnunet-dpu model. Make one with `nnunet-dpu export`.")
    if crc32(memoryview(model)[mark.end() :], crc32(model[: mark.start(1)] + b"0" * 8)) != int(mark[1], 16):
        raise DPUError(f"{path} is truncated, damaged or edited: its checksum is wrong. Copy or export it again.")
    return model
