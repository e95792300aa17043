"""Pictures of one case, with each label map painted on the same slice."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from nnunet_dpu.evaluation.labels import read_mask
from nnunet_dpu.evaluation.pages.painting import paint
from nnunet_dpu.evaluation.pages.sections import section_of
from nnunet_dpu.evaluation.structures import Structures
from nnunet_dpu.runtime.cases import Case


def overlays(
    case: Case, masks: Sequence[Path], frame: int = 0, structures: Structures | None = None
) -> tuple[int, list[Image.Image]]:
    """The slice on which the last of `masks` differs most from the first, and a picture of it for each mask."""
    scan = case.open()[0]
    section = section_of([read_mask(path, scan.grid, structures)[frame] for path in masks], scan.grid)
    return section.number, paint(section, scan.load()[frame, 0], scan.grid)
