"""The named networks."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnunet_dpu.architectures.spec import Block, Encoder, Fusion


@dataclass(frozen=True, kw_only=True)
class Design:
    """A network before it meets the plans. The last width and block repeat for all deeper stages."""

    widths: Sequence[int] = (32,)
    blocks: Sequence[Block] = ("dp",)
    fusion: Fusion = "concat"
    encoder: Encoder = "unet"
    strided_stem: bool = False


NETWORKS = {
    "dpu": Design(),
    "fast": Design(widths=(16, 32, 48), blocks=("plain", "dp"), fusion="add", strided_stem=True),
    "dpu_a": Design(blocks=("dilated",)),
    "pocket": Design(blocks=("plain",)),
    "mobilenetv1": Design(encoder="mobilenetv1", blocks=("single",), strided_stem=True),
    "mobilenetv2": Design(encoder="mobilenetv2", blocks=("single",), strided_stem=True),
    "espnet": Design(widths=(20, 64, 128), blocks=("esp",), strided_stem=True),
}
