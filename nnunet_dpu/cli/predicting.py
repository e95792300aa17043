"""The `predict` command."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator

from nnunet_dpu.cli import printing


def predict(options: Namespace) -> int:
    """Segment scans with an exported model."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Our own threads fill the cores. Read when numpy loads.
    from nnunet_dpu.cohort import predict_folder
    from nnunet_dpu.runtime import Segmenter
    from nnunet_dpu.runtime.batch import Outcome

    def progress(outcomes: Iterable[Outcome], total: int) -> Iterator[Outcome]:
        for outcome in printing.progress(outcomes, total):
            if outcome.error:
                print(f"\rFailed: {outcome.error}", file=sys.stderr)
            yield outcome

    segmenter = Segmenter(
        options.model,
        device=options.device,
        threads=options.threads,
        mirror=options.mirror,
        sliding_window=options.sliding_window,
        postprocess=not options.keep_islands,
    )
    written, measured, failed, tables, seconds = predict_folder(
        segmenter,
        options.input,
        options.output,
        volumes=options.volumes,
        review=options.review,
        format=options.format,
        series=options.series,
        probabilities=options.probabilities,
        skip_finished=options.skip_finished,
        num_parts=options.num_parts,
        part_id=options.part_id,
        progress=progress,
    )
    print(f"Wrote {len(written)} of {len(written) + len(failed)} masks to {options.output}.")
    if tables:
        print(
            f"Wrote {', '.join(table.name for table in tables)}"
            + f", with {len(measured)} masks that were there" * bool(measured)
            + "."
        )
    if options.timing:
        printing.table(
            [["Stage", "Seconds, over all threads"], *([stage, f"{spent:.3f}"] for stage, spent in seconds.items())]
        )
    return int(bool(failed))
