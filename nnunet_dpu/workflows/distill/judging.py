"""The last stage: the student beside the teacher's stored answers, and what would help if it fails."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from nnunet_dpu.evaluation.comparison import Comparison, Contender, compare
from nnunet_dpu.evaluation.folders import score_files
from nnunet_dpu.evaluation.measurement import Measurement, measure
from nnunet_dpu.evaluation.statistics import means, table
from nnunet_dpu.evaluation.structures import Structures
from nnunet_dpu.runtime.cases import Case
from nnunet_dpu.workflows.distill.answering import Answering
from nnunet_dpu.workflows.distill.job import Inputs

CONVERGED_STEPS = 20_000
ADVICE_CASES = 3


def judge(
    inputs: Inputs,
    answering: Answering,
    teacher: Measurement,
    student: Path,
    cases: Sequence[Case],
    *,
    tolerance: float | None,
    notes: Sequence[str],
) -> Comparison:
    """Run the student on the held-out `cases`, in its own folder. The teacher is not run again."""
    made, folds = answering.fewest_passes(cases), len(inputs.teacher.networks)
    parameters = sum(each.numel() for each in next(iter(inputs.teacher.networks.values())).parameters())
    about = {"parameters": parameters * min(made, folds), "macs": None, "precision": "torch"}
    baseline = Contender("Teacher", replace(inputs.spec, about=about), made > folds, measured=teacher)
    notes = [
        *inputs.notes,
        *notes,
        f"The teacher's masks are its stored answers, from {made} of the {len(answering.passes.order)} passes (folds "
        f"times mirrorings) that nnU-Net would make. Its time is theirs, in torch on {inputs.device.type}.",
    ]
    if inputs.assumed:
        notes.append(
            f"The teacher is assumed to have been trained on {inputs.spec.orientation} files, as your scans are. If "
            "not, its masks may be wrong or mirrored, which agreement cannot show: give --orientation."
        )
    labels = {case.name: inputs.split.labels[case.name] for case in cases} if inputs.split.labels else None
    return compare(
        [baseline, Contender("Student", student)], cases, labels, student.parent, tolerance=tolerance, notes=notes
    )


def after_a_fail(
    comparison: Comparison, answering: Answering, student: Path, learnt: Sequence[Case], steps: int, unused: int
) -> str:
    """Measure the agreement on some training cases too, and advise."""
    cases = [case for case in learnt if answering.is_answered(case)][:ADVICE_CASES]
    if not cases:
        return advice(0, 0, steps, unused)
    masks = (
        answering.masks(cases, student.parent / "taught").masks,
        measure(student, cases, student.parent / "learnt").masks,
    )
    held_out = _agreement(comparison.masks[-2][1], comparison.masks[-1][1], comparison.structures)
    training = _agreement(*masks, comparison.structures)
    return (
        f"It agrees with the teacher to {training:.1f} on {len(cases)} scans that it learnt from, and to "
        f"{held_out:.1f} on the held-out ones. {advice(training, held_out, steps, unused)}"
    )


def advice(training: float, held_out: float, steps: int, unused: int) -> str:
    """What would help most, from the agreement on training and held-out scans, and how many the budget left out."""
    if unused:
        return f"More time would help most: {unused} of your scans went unused. Run this again with a larger --budget."
    if training - held_out > (100 - held_out) / 3:
        return "More scans would help most: it has learnt its own far better than new ones."
    if steps < CONVERGED_STEPS:
        return f"More time would help most: it made {steps:,} steps. Run this again with a larger --budget, to go on."
    return 'A wider student would help most: it cannot fit even its own scans. Set "width" with --settings.'


def _agreement(teacher: Mapping[str, Path], student: Mapping[str, Path], structures: Structures) -> float:
    return 100 * means(table(score_files(teacher, student, structures), list(structures.members), "dice"))[-1]
