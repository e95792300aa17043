"""The teacher's stored answers: one file a case, named by the teacher's weights and the case's voxels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import blosc2
import numpy as np
import torch

from nnunet_dpu.files import atomic, file_digest
from nnunet_dpu.losses.answers import unpack
from nnunet_dpu.runtime.resampling import Resize
from nnunet_dpu.runtime.restoration import restore
from nnunet_dpu.runtime.spec import ModelSpec

SLAB_VALUES = 2**21


class ClassVectors(NamedTuple):
    """The mean decoder features of each class that the teacher found in each slab of a case.

    Attributes:
        scales: The stride and the width of each feature map, finest first. A row of `values` holds them side by side.
        centres: Each slab's middle along the first axis. A 2D teacher's slabs are slices.
        rows: (n, 2): the slab and the head of each row.
    """

    scales: list[tuple[list[int], int]]
    centres: np.ndarray
    rows: np.ndarray
    values: np.ndarray

    def near(self, position: float) -> tuple[np.ndarray, np.ndarray]:
        """The heads that the nearest slab has, and their vectors."""
        found = self.rows[:, 0] == np.abs(self.centres - position).argmin()
        return self.rows[found, 1], self.values[found]


class Answer(NamedTuple):
    """The teacher on one preprocessed case.

    Attributes:
        best: (k, z, y, x), packed as in `losses.answers`. It may still be on disk: index it to read a part.
        passes: How many folds and mirrorings it averages.
        seconds: What those took.
    """

    best: Any
    vectors: ClassVectors
    passes: int
    seconds: float


@dataclass(frozen=True)
class Answers:
    """One teacher's. They depend on no label and no split, so every fold and rerun under that teacher shares them."""

    folder: Path

    def path(self, image: Path) -> Path:
        """Where the answer to a preprocessed image's file is, if there is one."""
        return self.folder / f"{file_digest(image)[:40]}.b2nd"


def read_answer(path: Path) -> Answer:
    """Open an answer, leaving its voxels on disk."""
    best = blosc2.open(str(path), mode="r", dparams={"nthreads": 1})
    facts = best.vlmeta["answer"]
    scales = [(list(stride), width) for stride, width in facts["scales"]]
    rows = np.array(facts["rows"], np.int32).reshape(-1, 2)
    values = np.frombuffer(facts["values"], np.float16).reshape(len(rows), sum(width for _, width in scales))
    vectors = ClassVectors(scales, np.array(facts["centres"]), rows, values)
    return Answer(best, vectors, facts["passes"], facts["seconds"])


def packed_for_patches(array: np.ndarray, *, flat: bool) -> blosc2.NDArray:
    """An array (channel, z, y, x) compressed in small blocks, so that reading a patch unpacks little else."""
    blocks = (len(array), *np.minimum((1, 64, 64) if flat else (16, 16, 32), array.shape[1:]).tolist())
    chunks, options = (*blocks[:2], *array.shape[2:]), {"codec": blosc2.Codec.LZ4, "nthreads": 1}
    return blosc2.asarray(np.ascontiguousarray(array), chunks=chunks, blocks=blocks, cparams=options)


def write_answer(path: Path, answer: Answer) -> None:
    """Write an answer atomically."""
    vectors = answer.vectors
    best = packed_for_patches(answer.best, flat=len(vectors.centres) == answer.best.shape[1])
    best.vlmeta["answer"] = {
        "scales": vectors.scales,
        "centres": vectors.centres.tolist(),
        "rows": vectors.rows.tolist(),
        "values": vectors.values.astype(np.float16).tobytes(),
        "passes": answer.passes,
        "seconds": answer.seconds,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as partial:
        partial.write_bytes(best.to_cframe())


def slabs(shape: Sequence[int], heads: int) -> list[slice]:
    """Parts of the first axis that are small enough to hold every head."""
    depth = max(SLAB_VALUES // (heads * math.prod(shape[1:])), 1)
    return [slice(top, min(top + depth, shape[0])) for top in range(0, shape[0], depth)]


def labels_of(answer: Answer, spec: ModelSpec) -> np.ndarray:
    """The teacher's labels (z, y, x), on the network's grid. Of regions, the last that is there wins."""
    labels, values = np.empty(answer.best.shape[1:], np.int16), np.array([0] * spec.regions + spec.head_labels)
    for slab in slabs(labels.shape, len(answer.best)):
        best = unpack(torch.from_numpy(answer.best[:, slab]), len(spec.head_labels))
        labels[slab] = values[
            torch.where(best.scores > 0, best.heads + 1, 0).amax(0) if spec.regions else best.heads[0]
        ]
    return labels


def restore_answer(answer: Answer, back: Resize, spec: ModelSpec, mask: np.ndarray) -> None:
    """Fill `mask`, on the scan's own grid: slab by slab, with only the classes that win somewhere in the slab."""
    for slab in slabs(mask.shape, len(spec.head_labels)):
        best = unpack(
            torch.from_numpy(answer.best[:, back.axes[0].sources(slab)]).movedim(0, -1), len(spec.head_labels)
        )
        winning = best.heads[best.scores > 0] if spec.regions else best.heads[..., 0]
        heads = sorted({0, *winning.flatten().bincount().nonzero().flatten().tolist()})
        logits = best.dense(len(spec.head_labels))[..., heads].movedim(-1, 0)
        tile = (slab, *(slice(0, size) for size in mask.shape[1:]))
        logits = logits[:, :, *(axis.sources(part) for axis, part in zip(back.axes[1:], tile[1:]))].contiguous()
        restore(
            logits.numpy(),
            tile,
            back,
            replace(spec, head_labels=[spec.head_labels[head] for head in heads]),
            mask,
            None,
        )
