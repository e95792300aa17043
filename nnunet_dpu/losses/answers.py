"""A teacher's logits in a size that does not grow with the classes: each voxel's few best heads, with their scores.

A score is a logit. Under a softmax it is counted from the voxel's highest, since a shift changes nothing there.
"""

from typing import NamedTuple

from torch import Tensor

REACH = 10.0
"""Scores are stored up to this far from zero, where a probability is within 5e-5 of 0 or 1."""
MISSING = -1
"""In place of a packed answer, where the teacher gave none."""


class Best(NamedTuple):
    """The best heads and their scores, best first, both shaped (*size, k)."""

    heads: Tensor
    scores: Tensor

    @classmethod
    def of(cls, logits: Tensor, k: int, *, regions: bool) -> Best:
        """From logits (*size, head)."""
        scores, heads = logits.topk(k)
        return cls(heads.short(), scores.float() - (0 if regions else scores[..., :1].float()))

    def mixed(self, logits: Tensor, share: Tensor | float, *, regions: bool) -> Best:
        """A `share` of the way to other logits (*size, head). Heads that were not kept count as the last one."""
        known = self.scores[..., -1:].expand(logits.shape).scatter(-1, self.heads.long(), self.scores)
        return Best.of(known.lerp_(logits.float(), share), self.heads.shape[-1], regions=regions)  # type: ignore[arg-type]

    def dense(self, count: int) -> Tensor:
        """Logits (*size, head), with the heads that were not kept far below."""
        return self.scores.new_full((*self.scores.shape[:-1], count), -REACH).scatter_(
            -1, self.heads.long(), self.scores
        )


def pack(best: Best, count: int) -> Tensor:
    """Each of `count` heads and its score as one int16, so that answers are cut and warped as labels are."""
    levels = (best.scores.clamp(-REACH, REACH) + REACH) * _levels(count) / (2 * REACH)
    return (levels.round() * count + best.heads).short()


def unpack(packed: Tensor, count: int) -> Best:
    """The inverse of `pack`, in any shape."""
    levels = (packed / count).floor_()
    return Best((packed - levels * count).long(), levels.mul_(2 * REACH / _levels(count)).sub_(REACH))


def _levels(count: int) -> int:
    return (2**15 // count - 1) // 2 * 2  # Even, so that zero is one of them.
