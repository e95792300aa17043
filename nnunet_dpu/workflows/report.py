"""`nnunet-dpu report`, for exported files and model folders alike."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nnunet_dpu.errors import DPUError
from nnunet_dpu.evaluation.comparison import Contender, compare
from nnunet_dpu.evaluation.folders import files_for
from nnunet_dpu.evaluation.report import write_report
from nnunet_dpu.evaluation.structures import Structures
from nnunet_dpu.runtime.cases import find_cases


def report_on(
    models: Sequence[Path],
    scans: Path,
    labels: Path | None,
    page: Path,
    *,
    names: Sequence[str] | None = None,
    tolerance: float | None = None,
) -> dict[str, Any]:
    """Compare `models` with the first of them, write the report, and return its facts."""
    if page.suffix not in (".html", ".htm"):
        raise DPUError(f"The output must be a file that ends in .html, not {page}.")
    names = names or _distinct_names(models)
    if len(names) != len(models):
        raise DPUError(f"{len(names)} names were given for {len(models)} models.")
    with tempfile.TemporaryDirectory() as scratch:
        contenders = [
            _contender(*each, Path(scratch, f"{index}.onnx")) for index, each in enumerate(zip(names, models))
        ]
        spec = contenders[0].spec
        cases = find_cases(scans, len(spec.channels), pictures=spec.reader == "pixels")
        names, structures = [case.name for case in cases], Structures.from_labels(spec.labels)
        references = None if labels is None else files_for(names, labels, "reference", structures=structures)
        comparison = compare(contenders, cases, references, Path(scratch), tolerance=tolerance)
        write_report(comparison, page)
    return comparison.facts


def _contender(name: str, model: Path, scratch_file: Path) -> Contender:
    """An exported file runs as `nnunet-dpu predict` runs it; a model folder, as `nnUNetv2_predict` would."""
    if model.suffix.lower() == ".onnx":
        return Contender(name, model)
    from nnunet_dpu.export.exporter import export_model  # Only a model folder needs torch.
    from nnunet_dpu.export.survey import commonest_orientation
    from nnunet_dpu.trained.dataset import own_split
    from nnunet_dpu.trained.location import locate
    from nnunet_dpu.trained.model import TrainedModel

    location = locate(model).usual_folds()
    trained, fingerprint = TrainedModel.load(location), location.read_json("dataset_fingerprint.json")
    orientation = commonest_orientation(own_split(trained).training)
    export_model(trained, scratch_file, precision="fp32", orientation=orientation, fingerprint=fingerprint)
    return Contender(name, scratch_file, mirror=True, sliding_window=True)


def _distinct_names(models: Sequence[Path]) -> list[str]:
    """As few trailing parts of each path as tell them apart."""
    paths = [model.absolute().parts for model in models]
    for depth in range(1, max(map(len, paths))):
        names = ["/".join(parts[-depth:]) for parts in paths]
        if len(set(names)) == len(names):
            return names
    return [f"{parts[-1]} ({index})" for index, parts in enumerate(paths, 1)]
