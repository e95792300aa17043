"""PNG, BMP and JPEG, through Pillow, as in nnU-Net."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import BmpImagePlugin, Image, JpegImagePlugin, PngImagePlugin

from nnunet_dpu.scans.grid import Grid
from nnunet_dpu.scans.scan import Scan, reading

_OPENERS: dict[str, Any] = {  # `Image.open` has a size limit of its own, below ours.
    ".png": PngImagePlugin.PngImageFile,
    ".bmp": BmpImagePlugin.BmpImageFile,
    ".jpg": JpegImagePlugin.JpegImageFile,
    ".jpeg": JpegImagePlugin.JpegImageFile,
}
_PNG_DEPTH = 24
"""The offset of the bits a sample, which the colour type follows."""
_PNG_GREY_WITH_ALPHA = 4


def open_picture(path: Path) -> Scan:
    """Read a header. Palettes give their colours, and grey loses its alpha."""
    opener = _OPENERS[path.suffix.lower()]
    with reading(path), path.open("rb") as file:
        depth, colour_type = file.read(_PNG_DEPTH + 2)[_PNG_DEPTH:]
        with opener(path) as picture:
            png, shape = picture.format == "PNG", (1, picture.height, picture.width)
            mode = {"P": "RGB", "CMYK": "RGB"}.get(picture.mode, picture.mode)
    components = 1 if png and colour_type == _PNG_GREY_WITH_ALPHA else Image.getmodebands(mode)

    def load() -> np.ndarray:
        with reading(path):
            with opener(path) as picture:
                picture.verify()
            if png and depth == 16 and colour_type:  # Pillow would keep 8 bits of each sample.
                import imagecodecs

                pixels = imagecodecs.png_decode(path.read_bytes())
            else:
                with opener(path) as picture:
                    picture.info.pop("transparency", None)
                    pixels = np.array(picture.convert(mode))
        pixels = pixels.astype(np.uint8) if pixels.dtype == bool else pixels
        return np.moveaxis(pixels.reshape(1, *shape, -1)[..., :components], -1, 1)

    return Scan(grid=Grid(shape, None), axes=2, components=components, is_colour=components > 1, load=load, save=_save)


def _save(mask: np.ndarray, target: Path) -> None:
    Image.fromarray(mask[0, 0]).save(target)
