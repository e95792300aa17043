"""From a template to a page."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from nnunet_dpu.files import atomic
from nnunet_dpu.scans.palette import colour


def write_page(page: Path, template: Path, context: Mapping[str, Any]) -> None:
    """Fill a template that extends `base.html`. All text is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    html = environment.get_template(template.name).render(context, colour=colour)
    with atomic(page) as partial:
        partial.write_text(html, encoding="utf-8", errors="backslashreplace")


def data_uri(picture: Image.Image) -> str:
    """A picture as text, to embed in a page."""
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=80, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
