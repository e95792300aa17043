"""`python -m nnunet_dpu` is the `nnunet-dpu` command."""

import sys

from nnunet_dpu.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
