"""A teacher's part in one training: finding it, storing its answers, and the terms that it adds to the loss."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from nnunet_dpu.architectures.dpunet import DPUNet
from nnunet_dpu.distillation.answers import Answers, read_answer
from nnunet_dpu.distillation.methods import Method
from nnunet_dpu.distillation.objective import Objective
from nnunet_dpu.distillation.passes import Passes
from nnunet_dpu.distillation.recall import RECALLED, Recall
from nnunet_dpu.distillation.teacher import Teacher
from nnunet_dpu.errors import DPUError
from nnunet_dpu.trained.model import TrainedModel
from nnunet_dpu.trainers import ranks
from nnunet_dpu.trainers.batches import Batches
from nnunet_dpu.trainers.cases import Cases
from nnunet_dpu.trainers.planner import Plan, expected_minutes
from nnunet_dpu.trainers.settings import Settings

ANSWERS_FOLDER = "dpu_answers"


def is_live(settings: Settings, methods: Mapping[str, type[Method]]) -> bool:
    """Whether the teacher runs beside the student, and not once beforehand."""
    if settings.method is None:
        return False
    return settings.teacher_interval is not None or methods[settings.method] not in RECALLED


def teacher_seconds(settings: Settings, plan: Plan, device: torch.device) -> float:
    """The teacher's share of a schedule."""
    return 60 * settings.teacher_share * expected_minutes(settings, plan, device)


def store_answers(
    passes: Passes, answers: Answers, cases: Cases, seconds: float, *, every_case: bool, resumed: bool
) -> str:
    """Have the teacher answer `cases` within `seconds`, each rank its share. Returns a line for the log.

    With `every_case`, only further folds and mirrorings are limited. With no time, or if `resumed`, what is stored
    is enough.
    """
    paths = []
    for name in cases.names:
        paths.append(answers.path(cases.file(name)))
        passes.report(f"Looking for stored answers: case {len(paths)} of {len(cases)}")
    order = ranks.share(np.random.default_rng(0).permutation(len(paths)).tolist())
    questions = [[(paths[index], partial(cases.read, cases.names[index]))] for index in order]
    if not ranks.agreed((resumed or not seconds) and any(path.exists() for path in paths)):
        passes.run(questions, seconds, essential=len(questions) if every_case else 1)
    ranks.wait()
    cases.answers = {name: path for name, path in zip(cases.names, paths) if path.exists()}
    spent = np.array([read_answer(path)[2:] for path in cases.answers.values()]).reshape(-1, 2)
    return (
        f"The teacher has answered {len(spent)} of {len(cases)} cases, in {spent[:, 0].max(initial=0):.0f} of its "
        f"{len(passes.order)} passes, which took {spent[:, 1].sum():.0f} s. They are kept in {answers.folder}."
    )


def with_stored_teacher(
    objective: Objective, kind: type[Method], settings: Settings, student: torch.nn.Module, cases: Cases
) -> Objective:
    """The objective with a method's terms, from the answers in `cases`."""
    theirs = read_answer(next(iter(cases.answers.values()))).vectors.scales
    ours = student.decoder.feature_scales if isinstance(student, DPUNet) else []
    torch.manual_seed(settings.seed)  # Every rank starts from the same projections.
    method = Recall(kind, ours, theirs, **_weights(settings, temperature=1))
    return replace(objective, method=method.to(next(student.parameters()).device))


def with_live_teacher(
    objective: Objective,
    kind: type[Method],
    settings: Settings,
    student: torch.nn.Module,
    model: TrainedModel,
    batches: Batches,
) -> Objective:
    """The objective with a method's terms, from a teacher that is asked about the student's own batches."""
    stride = np.prod(model.setup.configuration.pool_op_kernel_sizes, axis=0)
    images, reference = next(batches.for_validation(1))
    teacher = Teacher(list(model.networks.values()), images.device, len(batches.patch))
    if not teacher.reads(batches.patch) and np.any(batches.patch % stride):
        raise DPUError(f"patch_size is {batches.patch}, but a live teacher needs multiples of {stride.tolist()}.")
    method = kind(**_weights(settings, temperature=2))
    objective = replace(objective, teacher=teacher, method=method, interval=settings.teacher_interval or 1)
    torch.manual_seed(settings.seed)
    objective.prepare(student, images, reference)
    return objective


def answers_of(digest: str, dataset_results: Path) -> Answers:
    """The store of the teacher with this digest."""
    return Answers(dataset_results / ANSWERS_FOLDER / digest[:16])


def _weights(settings: Settings, *, temperature: float) -> dict[str, float]:
    return {"alpha": settings.alpha, "beta": settings.beta, "temperature": settings.temperature or temperature}
