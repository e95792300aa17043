"""The `predict` command."""

import os
import sys
from argparse import Namespace
from collections import Counter
from contextlib import closing

from nnunet_dpu.cli import printing
from nnunet_dpu.errors import DPUError


def predict(options: Namespace) -> int:
    """Segment scans with an exported model."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Our own threads fill the cores. Read when numpy loads.
    from nnunet_dpu.runtime import Segmenter, batch
    from nnunet_dpu.runtime.cases import find_cases
    from nnunet_dpu.runtime.outputs import in_format

    if not 0 <= options.part_id < options.num_parts:
        raise DPUError(
            f"-part_id is {options.part_id}. Expected 0 or more, and below -num_parts ({options.num_parts})."
        )
    segmenter = Segmenter(
        options.model,
        device=options.device,
        threads=options.threads,
        mirror=options.mirror,
        sliding_window=options.sliding_window,
        postprocess=not options.keep_islands,
    )
    spec = segmenter.spec
    pictures = spec.reader == "pixels"
    cases = find_cases(
        options.input, len(spec.channels), output=options.output, pictures=pictures, series=options.series
    )
    if options.format:
        cases = in_format(cases, options.format)
    batch.refuse_replacing(cases, options.output)
    if options.output.resolve() == options.input.resolve():
        raise DPUError("The next run would take the masks for scans. Choose an output folder other than the input.")
    cases = cases[options.part_id :: options.num_parts]
    if options.skip_finished:
        cases = [
            case for case in cases if not batch.is_finished(case, options.output, probabilities=options.probabilities)
        ]
    # A file of another format beside a scan, under its name, may be its reference or a copy of it.
    beside = options.format and options.input.is_file() and options.output.resolve() == options.input.parent.resolve()
    if beside or options.output.resolve().is_relative_to(options.input.resolve()):
        batch.claim_inner_folder(cases, options.output)
    failed, seconds = 0, Counter[str]()
    with closing(
        batch.segment_cases(segmenter, cases, options.output, probabilities=options.probabilities)
    ) as outcomes:
        for outcome in printing.progress(outcomes, len(cases)):
            seconds.update(outcome.seconds)
            if outcome.error:
                failed += 1
                print(f"\rFailed: {outcome.error}", file=sys.stderr)
    print(f"Wrote {len(cases) - failed} of {len(cases)} masks to {options.output}.")
    if options.timing:
        printing.table(
            [["Stage", "Seconds, over all threads"], *([stage, f"{spent:.3f}"] for stage, spent in seconds.items())]
        )
    return int(failed > 0)
