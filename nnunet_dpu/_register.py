"""Show nnU-Net our trainers. `nnunet_dpu.pth` imports this when Python starts.

nnU-Net has no entry points: it searches its own tree, then the folders in `nnUNet_extTrainer`.
"""

import os

_folder = os.path.join(os.path.dirname(__file__), "_discovery")  # noqa: PTH118, PTH120 (pathlib is slow to import)
_listed = [entry for entry in os.environ.get("nnUNet_extTrainer", "").split(os.pathsep) if entry]  # noqa: SIM112
if _folder not in _listed:
    os.environ["nnUNet_extTrainer"] = os.pathsep.join([*_listed, _folder])  # noqa: SIM112
