"""Which teacher a training uses, and whether it suits the student."""

import os
from pathlib import Path

from nnunet_dpu.errors import DPUError, differences
from nnunet_dpu.trained.dataset import Splits, teaching_folds
from nnunet_dpu.trained.location import FINAL, Location, locate
from nnunet_dpu.trained.model import Setup

VARIABLE = "nnUNet_dpu_teacher"


def choose_teacher(student: Setup, fold: str, splits: Splits, results: Path) -> tuple[Location, bool]:
    """The teacher that the user named, or else the one in `results`.

    Returns:
        Its folds that saw none of the student's validation cases. A named teacher with no such fold is used all the
        same, and the second value, which says that validation leaks, is then true.
    """
    if named := os.environ.get(VARIABLE):
        return teaching_folds(locate(Path(named)), fold, splits)
    candidates = {}
    for configuration in _lineage(student):
        for folder in sorted({file.parent.parent for file in results.glob(f"*__{configuration}/fold_*/{FINAL}")}):
            location = locate(folder)
            configurations = (location.read_json("plans.json") or {}).get("configurations", {})
            is_student = "dpu_architecture" in configurations.get(configuration, {})
            clean, leaked = teaching_folds(location, fold, splits)
            if not is_student and not leaked:
                candidates[folder] = clean
    if len(candidates) > 1:
        listed = "".join(f"\n  {folder}" for folder in candidates)
        raise DPUError(f"Several models could teach. Set {VARIABLE} to one of them:{listed}")
    if not candidates:
        raise DPUError(
            f"No teacher in {results} for configuration {student.configuration_name} and fold {fold} (models that "
            f"trained on this fold's validation cases do not count). Set {VARIABLE} to a model's path, or train one:\n"
            f"  nnUNetv2_train {student.plans.dataset_name} {student.configuration_name} {fold} "
            f"-p {student.plans.plans_name}"
        )
    return candidates.popitem()[1], False


def check_teacher(teacher: Setup, student: Setup) -> None:
    """Stop unless the teacher can read the student's patches and answers with the student's labels."""
    found = differences(teacher.describe(), student.describe(), ("teacher", "student"))
    if found:
        raise DPUError(
            f"The teacher does not fit the student's plans:{found}\n"
            "Train on the teacher's plans: `nnunet-dpu distill TEACHER` does, and so does `-p` after "
            f"nnUNetv2_move_plans_between_datasets. Or set {VARIABLE} to another teacher."
        )


def _lineage(setup: Setup) -> list[str]:
    """The configuration, and those that it inherits from."""
    names = [setup.configuration_name]
    while parent := setup.plans.plans["configurations"][names[-1]].get("inherits_from"):
        names.append(parent)
    return names
