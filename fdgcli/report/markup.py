"""What the HTML pages share. Each is one file that needs no network, so its pictures are inside it."""

import base64
import io
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2
import numpy as np
from PIL import Image

from ..files import write_text

if TYPE_CHECKING:
    from ..models.embed import StoredImages

_THUMBNAIL = 192


def write_page(path: Path, template: str, **values: object) -> None:
    """The templates are in pages/. They escape every value."""
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("pages"))
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["data_url"] = _data_url
    page = environment.get_template(template).render(values)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, page.replace("\r", "&#13;"))  # A browser would turn that character of a name into \n.


def as_jpeg(picture: Image.Image, side: int) -> bytes:
    """In its own proportions, and no larger than `side`."""
    shown, out = picture.copy(), io.BytesIO()
    shown.thumbnail((side, side))
    shown.info.clear()  # A comment in the file may name a patient.
    shown.save(out, "JPEG", quality=90, subsampling=0)
    return out.getvalue()


def thumbnail(images: "StoredImages", row: int) -> bytes:
    """An image as the network is given it."""
    return as_jpeg(Image.fromarray(images.read(np.array([row]))[0]), _THUMBNAIL)


def _data_url(content: bytes, kind: str = "jpeg") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
