"""The training loss: deep supervision, plus a method's terms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nnunet_dpu.architectures.dpunet import Scales
from nnunet_dpu.devices import autocast, training_precision
from nnunet_dpu.distillation.methods import Lesson, Method
from nnunet_dpu.distillation.recall import Recall
from nnunet_dpu.distillation.teacher import Teacher
from nnunet_dpu.losses.reference import Reference, precise
from nnunet_dpu.losses.sampling import sample_cells
from nnunet_dpu.losses.supervised import Dice, supervised_loss

_GOLDEN = (5**0.5 - 1) / 2


def scale_weights(count: int) -> list[float]:
    """nnU-Net's deep-supervision weights: each scale counts half as much as the next finer, and they sum to 1."""
    return [0.5**index / (2 - 0.5 ** (count - 1)) for index in range(count)]


@dataclass(frozen=True, kw_only=True)
class Objective:
    """Runs the networks in mixed precision and computes the terms in fp32.

    Attributes:
        head_strides: Those of the student's decoder, if it can answer at chosen cells.
        teacher: A live one, which is asked in every `interval`-th step.
    """

    dice: Dice
    head_strides: Sequence[tuple[Sequence[int], Sequence[int]]] = ()
    method: Method | Recall | None = None
    teacher: Teacher | None = None
    interval: int = 1
    mixed_precision: bool = True
    sum_ranks: Callable[[Tensor], Tensor] | None = None

    def prepare(self, student: nn.Module, images: Tensor, reference: Reference) -> None:
        """Size the method's parameters from one example, leaving the student as it is."""
        if isinstance(self.method, Method):
            with torch.no_grad():
                lesson = self._lesson(self.answer(student.eval(), images, reference, whole=True)[0], images, reference)
            self.method.prepare(lesson)
            self.method.to(images.device)

    def answer(
        self, student: nn.Module, images: Tensor, reference: Reference, *, step: int = 0, whole: bool = False
    ) -> tuple[Scales, list[Reference]]:
        """The student's forward pass, and the reference at each scale. Unless `whole`, both may be a sample."""
        whole |= self.dice.weights == "generalised"  # It rests on the smallest class, which a sample may miss.
        samples = [
            sample_cells(reference.coarse(written), [a // b for a, b in zip(read, written)], step * _GOLDEN % 1)
            for read, written in (() if whole else self.head_strides)
        ]
        with training_precision(images, mixed=self.mixed_precision):
            if samples:
                cells, references = map(list, zip(*samples))
                return student(images, with_features=True, cells=cells), references
            answer = student(images, with_features=True)
        steps = ([a // b for a, b in zip(images.shape[2:], logits.shape[2:])] for logits in answer.logits)
        return answer, [reference.coarse(each) for each in steps]

    def supervised(self, answer: Scales, references: Sequence[Reference]) -> Tensor:
        """The supervised loss over all scales."""
        scales = [
            weight * supervised_loss(logits, reference, self.dice, self.sum_ranks)
            for weight, logits, reference in zip(scale_weights(len(references)), answer.logits, references)
        ]
        return sum(scales[1:], scales[0])

    def asks_teacher(self, step: int) -> bool:
        """Whether a live teacher runs in this step."""
        return self.teacher is not None and step % self.interval == 0

    def allows_crops(self, step: int, crop: Sequence[int]) -> bool:
        """Not in the steps of a live teacher that misreads them."""
        return self.teacher is None or not self.asks_teacher(step) or self.teacher.reads(crop)

    def terms(self, student: nn.Module, images: Tensor, reference: Reference, step: int) -> dict[str, Tensor]:
        """The named, weighted terms whose sum is the loss."""
        live = self.asks_teacher(step)
        answer, references = self.answer(student, images, reference, step=step, whole=live)
        answer = answer._replace(logits=[precise(logits) for logits in answer.logits])
        terms = {"supervised": self.supervised(answer, references)}
        if isinstance(self.method, Recall):
            terms |= self.method(answer, references, scale_weights(len(references)))
        elif live and self.method is not None:
            terms |= self.method(self._lesson(answer, images, reference))
        return terms

    def _lesson(self, answer: Scales, images: Tensor, reference: Reference) -> Lesson:
        if self.teacher is None or not isinstance(self.method, Method):
            raise ValueError("A distillation method needs a teacher.")
        sizes = [logits.shape[2:] for logits in answer.logits]
        with autocast(images.device, enabled=self.mixed_precision):
            theirs = self.teacher(images, sizes if self.method.every_scale else sizes[:1])
        return Lesson(answer, theirs, reference, scale_weights(len(sizes)))
