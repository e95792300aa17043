"""The terms that compare a student with its teacher."""

import torch
from torch import Tensor
from torch.nn import functional

from nnunet_dpu.losses.answers import unpack
from nnunet_dpu.losses.reference import precise, voxel_sums
from nnunet_dpu.losses.supervised import SMOOTH


def kd_loss(student: Tensor, teacher: Tensor, *, temperature: float, regions: bool = False) -> Tensor:
    """T² · KL(teacher ‖ student) of the softened logits, summed over heads and averaged over voxels (Hinton 2015)."""
    student, teacher = precise(student) / temperature, precise(teacher) / temperature
    if regions:  # Each head is a distribution over yes and no.
        log_student, log_teacher = (functional.logsigmoid(torch.cat([x, -x], 1)) for x in (student, teacher))
    else:
        log_student, log_teacher = student.log_softmax(1), teacher.log_softmax(1)
    return (log_teacher.exp() * (log_teacher - log_student)).sum() * (temperature**2 / student[:, 0].numel())


def answer_loss(student: Tensor, packed: Tensor, counts: Tensor, *, regions: bool, temperature: float = 1.0) -> Tensor:
    """KL(teacher ‖ student) plus 1 - Dice between their probabilities, on the voxels that the teacher has answered.

    The Dice has a squared denominator, so that it too is best where the two agree. It pools the batch, and leaves out
    the background and whatever the teacher does not see there. Without it, a term that is averaged over voxels drowns
    small structures early in a training.

    Args:
        student: Logits (batch, head, voxel).
        packed: The teacher's answers (batch, k, voxel).
        counts: How much each voxel counts, (batch, 1, voxel).
        regions: Whether heads are independent sigmoids.
        temperature: For both sides.
    """
    count, weights = student.shape[1], (packed[:, :1] >= 0) * counts
    best, logits = unpack(packed.clamp_min(0), count), precise(student)
    if temperature != 1:
        best, logits = best._replace(scores=best.scores / temperature), logits / temperature
    if regions:
        ours, theirs = logits.sigmoid(), torch.zeros_like(logits).scatter_(1, best.heads, best.scores.sigmoid())
        entropy = torch.special.entr(theirs) + torch.special.entr(1 - theirs)
        kl = (functional.binary_cross_entropy_with_logits(logits, theirs, reduction="none") - entropy) / count
    else:
        log_ours, log_theirs = logits.log_softmax(1), best.scores.log_softmax(1)
        kept = log_theirs.exp()
        kl = kept * (log_theirs - log_ours.gather(1, best.heads))
        ours, theirs = log_ours[:, 1:].exp(), torch.zeros_like(logits).scatter_(1, best.heads, kept)[:, 1:]
    volumes = voxel_sums(theirs.square(), weights).sum(0)
    gaps = voxel_sums((ours - theirs).square(), weights).sum(0)
    seen = volumes > 1
    misses = gaps / (voxel_sums(ours.square(), weights).sum(0) + volumes + SMOOTH)
    kl = temperature**2 * voxel_sums(kl, weights).sum() / weights.sum().clamp_min(1)
    return kl + (misses * seen).sum() / seen.sum().clamp_min(1)


def class_vectors(features: Tensor, masks: Tensor) -> Tensor:
    """The mean feature under each mask, as (batch, head, channel); zero for an empty mask."""
    features = features.to(torch.promote_types(features.dtype, torch.float32))
    weights = masks.flatten(2).to(features.dtype)
    return weights @ features.flatten(2).transpose(1, 2) / weights.sum(2, keepdim=True).clamp_min(1)


def class_vector_loss(student: Tensor, teacher: Tensor, masks: Tensor) -> Tensor:
    """AVKD: 1 - cos of the class vectors, averaged over the classes present in each image, then over images."""
    present = masks.flatten(2).any(2)
    distances = (1 - functional.cosine_similarity(student, teacher, dim=2)) * present
    per_image = distances.sum(1) / present.sum(1).clamp_min(1)
    return per_image.sum() / present.any(1).sum().clamp_min(1)


def feature_normalised(logits: Tensor, features: Tensor, scale: float) -> Tensor:
    """FNKD's logits: each voxel's times `scale` over the norm of its last feature vector (Xu et al. 2020)."""
    norms = precise(features).square().sum(1, keepdim=True).clamp_min(1e-6).sqrt()
    return precise(logits) * scale / functional.interpolate(norms, size=logits.shape[2:])


def similarity_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """SPKD: the squared distance between the row-normalised b×b Gram matrices, over b² (Tung and Mori 2019)."""
    flat = (precise(features).flatten(1) for features in (student, teacher))
    ours, theirs = (functional.normalize(rows @ rows.T, dim=1) for rows in flat)
    return functional.mse_loss(ours, theirs)


def cosine_maps(features: Tensor, masks: Tensor) -> Tensor:
    """AKD's logits, (batch, head, voxel): 10 · cos(voxel, class vector), and far below that for absent classes."""
    vectors = functional.normalize(class_vectors(features, masks), dim=2)
    cosines = vectors @ functional.normalize(precise(features).flatten(2), dim=1)
    return (10 * cosines).masked_fill(~masks.flatten(2).any(2, keepdim=True), -1e4)


def perspective_loss(maps: Tensor, masks: Tensor) -> Tensor:
    """Cross-entropy of `cosine_maps`, averaged over the voxels under any mask. Overlapping masks share a voxel."""
    targets = masks.flatten(2).to(maps.dtype)
    claims = targets.sum(1, keepdim=True)
    return -(targets / claims.clamp_min(1) * maps.log_softmax(1)).sum() / claims.count_nonzero().clamp_min(1)
