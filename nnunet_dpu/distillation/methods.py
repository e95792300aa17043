"""The distillation methods: MAVKD, and those that the paper compares it with."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nnunet_dpu.architectures.dpunet import Scales
from nnunet_dpu.errors import DPUError
from nnunet_dpu.losses import distillation as losses
from nnunet_dpu.losses.reference import Reference


@dataclass(frozen=True)
class Lesson:
    """Both networks' answers to one batch. `teacher.logits[i]` has the size of `student.logits[i]`."""

    student: Scales
    teacher: Scales
    reference: Reference
    weights: list[float]

    def paired_features(self) -> Iterator[tuple[float, Tensor, Tensor]]:
        """The deep-supervision weight and both networks' features, at each resolution that both have, finest first."""
        weights = {logits.shape[2:]: weight for logits, weight in zip(self.student.logits, self.weights)}
        theirs = {features.shape[2:]: features for features in self.teacher.features}
        for ours in self.student.features:
            if (size := ours.shape[2:]) in theirs:
                yield weights[size], ours, theirs[size]


class Method(nn.Module):
    """A way to distil. `forward` takes a `Lesson` and returns named, weighted terms to add to the supervised loss.

    Its parameters are trained and checkpointed, apart from the student's.

    Attributes:
        every_scale: Whether it reads the teacher's coarse logits too.
        uses_features: Whether it reads decoder features.
        needs_features: Whether it has nothing to learn from a teacher that offers none.
    """

    every_scale = False
    uses_features = True
    needs_features = True

    def __init__(self, *, alpha: float, beta: float, temperature: float) -> None:
        super().__init__()
        self.alpha, self.beta, self.temperature = alpha, beta, temperature

    def prepare(self, example: Lesson) -> None:
        """Create the parameters whose shapes depend on the two networks."""
        if self.uses_features and self.needs_features and not any(example.paired_features()):
            raise DPUError(
                f"{type(self).__name__} needs decoder features, and this teacher offers none at the student's "
                'resolutions. Set "method": "mavkd" in the dpu block to distil from its logits.'
            )

    def logit_term(self, lesson: Lesson) -> Tensor:
        """α · KD, at the finest scale or summed over all with their deep-supervision weights."""
        weights = lesson.weights if self.every_scale else [1.0]
        terms = [
            weight * losses.kd_loss(ours, theirs, temperature=self.temperature, regions=lesson.reference.heads.regions)
            for weight, ours, theirs in zip(weights, lesson.student.logits, lesson.teacher.logits)
        ]
        return self.alpha * sum(terms[1:], terms[0])


class KD(Method):
    """Softened logits at full resolution."""

    uses_features = False

    def forward(self, lesson: Lesson) -> dict[str, Tensor]:
        return {"kd": self.logit_term(lesson)}


class MSKD(KD):
    """Softened logits at every scale."""

    every_scale = True


class MAVKD(Method):
    """MSKD, plus the cosine distance between class vectors at every scale.

    Only the student is projected: two projections that both learn from this term would agree on a constant. The
    projection is a 1×1 convolution, applied after the pooling with which it commutes.
    """

    every_scale = True
    needs_features = False

    def prepare(self, example: Lesson) -> None:
        self.projections = nn.ModuleList(nn.Linear(s.shape[1], t.shape[1]) for _, s, t in example.paired_features())

    def forward(self, lesson: Lesson) -> dict[str, Tensor]:
        terms = []
        for project, (weight, ours, theirs) in zip(self.projections, lesson.paired_features()):
            masks = lesson.reference.pooled(ours.shape[2:])
            vectors = project(losses.class_vectors(ours, masks)), losses.class_vectors(theirs, masks)
            terms.append(weight * losses.class_vector_loss(*vectors, masks))
        return {"kd": self.logit_term(lesson), **({"avkd": self.beta * torch.stack(terms).sum()} if terms else {})}


class ProjectedMAVKD(Method):
    """MAVKD with the paper's teacher-side projection, which learns only to tell the classes apart, as in AKD."""

    every_scale = True
    matches_maps = False

    def prepare(self, example: Lesson) -> None:
        super().prepare(example)
        widths = [(s.shape[1], t.shape[1]) for _, s, t in example.paired_features()][: None if self.every_scale else 1]
        self.projections = nn.ModuleList(nn.Linear(ours, ours) for ours, _ in widths)
        self.teacher_projections = nn.ModuleList(nn.Linear(theirs, ours) for ours, theirs in widths)

    def forward(self, lesson: Lesson) -> dict[str, Tensor]:
        total = {"kd": self.logit_term(lesson)}
        for *projections, (weight, *features) in zip(
            self.projections, self.teacher_projections, lesson.paired_features()
        ):
            ours, theirs = (
                project(f.float().movedim(1, -1)).movedim(-1, 1) for project, f in zip(projections, features)
            )
            masks = lesson.reference.pooled(ours.shape[2:])
            maps = losses.cosine_maps(theirs, masks)
            vectors = losses.class_vectors(ours, masks), losses.class_vectors(theirs.detach(), masks)
            terms = {
                "avkd": self.beta * losses.class_vector_loss(*vectors, masks),
                "projector": losses.perspective_loss(maps, masks),
            }
            if self.matches_maps:
                terms["maps"] = self.beta * losses.kd_loss(
                    losses.cosine_maps(ours, masks), maps.detach(), temperature=1
                )
            for name, term in terms.items():
                total[name] = total.get(name, 0) + (weight if self.every_scale else 1) * term
        return total


class AKD(ProjectedMAVKD):
    """Adaptive perspective (Tian et al.): KD, class vectors and cosine maps, at the finest shared scale."""

    every_scale = False
    matches_maps = True


class FNKD(Method):
    """KD on logits that are divided by the norm of each voxel's last feature vector. τ is twice `temperature`."""

    def forward(self, lesson: Lesson) -> dict[str, Tensor]:
        ours, theirs = (
            losses.feature_normalised(side.logits[0], side.features[0], 2 * self.temperature)
            for side in (lesson.student, lesson.teacher)
        )
        return {
            "fnkd": self.alpha * losses.kd_loss(ours, theirs, temperature=1, regions=lesson.reference.heads.regions)
        }


class SPKD(Method):
    """Similarity-preserving distillation of the last feature maps, with its authors' weight of 3000."""

    def forward(self, lesson: Lesson) -> dict[str, Tensor]:
        return {
            "spkd": 3000 * self.beta * losses.similarity_loss(lesson.student.features[0], lesson.teacher.features[0])
        }


METHODS: dict[str, type[Method]] = {
    "kd": KD,
    "mskd": MSKD,
    "mavkd": MAVKD,
    "mavkd_projected": ProjectedMAVKD,
    "akd": AKD,
    "fnkd": FNKD,
    "spkd": SPKD,
}
