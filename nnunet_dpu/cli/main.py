"""The entry point."""

import logging
import os
import sys
from collections.abc import Sequence

from nnunet_dpu.cli.parser import build_parser
from nnunet_dpu.errors import DPUError, not_installed


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0, 1 if it failed, 3 if `--check` did not pass, or 130 after Ctrl-C."""
    options = build_parser().parse_args(arguments)
    handler, logger = logging.StreamHandler(), logging.getLogger("nnunet_dpu")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # ONNX Runtime's quantiser gives the root logger a handler.
    try:
        return options.run(options) or 0
    except (DPUError, OSError) as error:
        print(f"nnunet-dpu {options.command}: {error}", file=sys.stderr)
    except ModuleNotFoundError as error:
        need = not_installed(error, runtime=options.command in ("predict", "info"))
        print(f"nnunet-dpu {options.command} {need}", file=sys.stderr)
    except KeyboardInterrupt:
        if arguments is None and options.command == "predict":
            os._exit(130)  # Python would wait for the threads, and one pass of a network cannot be interrupted.
        return 130
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
    return 1
