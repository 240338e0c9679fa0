"""Decode a picture as a viewer shows it, and make crops and thumbnails of it."""

import base64
import io
import math
import warnings

import numpy as np

from hftrain.errors import missing_extra
from hftrain.records import BadRow

try:
    from PIL import Image, ImageOps
except ImportError as error:
    raise missing_extra("Reading pictures", "vision") from error

MAX_PIXELS = 64_000_000
MAX_ASPECT = 100  # Processors scale the short side, which would make a thin strip enormous.
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF", "PPM")
_LEAST_AREA, _MOST_STRETCH = 0.35, 4 / 3
_THUMBNAIL, _GAP = (192, 192), 6


def decode_picture(data: bytes, at_least: tuple[int, int] | None = None) -> Image.Image:
    """Upright and in RGB. With `at_least`, a JPEG may come smaller, which is quicker."""
    try:
        with warnings.catch_warnings(action="ignore"):
            picture: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
            _check_size(*picture.size)
            if at_least:
                picture.draft(None, at_least)
            return _in_rgb(ImageOps.exif_transpose(picture))
    except Image.DecompressionBombError:
        raise BadRow(f"has far more than the limit of {MAX_PIXELS:,} pixels. Scale it down.") from None
    except Image.UnidentifiedImageError:
        raise BadRow("is not a JPEG, PNG, GIF, WebP, BMP, TIFF or AVIF picture. Convert it to one.") from None
    except (OSError, ValueError, SyntaxError) as error:  # Pillow's name for a broken PNG is SyntaxError.
        raise BadRow(f"is damaged ({error}). Replace it.") from None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadRow(f"is {width:,} by {height:,}, more than the limit of {MAX_PIXELS:,} pixels. Scale it down.")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise BadRow(f"is {width:,} by {height:,}, more than {MAX_ASPECT} times as long as it is wide. Crop it.")


def _in_rgb(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16 bits to white, and shows whatever colour lies under a transparent pixel."""
    if picture.mode in ("I", "F"):
        raise BadRow("has 32-bit values, whose range is unknown. Save it with 8 or 16 bits.")
    if picture.mode.startswith("I;16"):
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def random_crop(picture: Image.Image, rng: np.random.Generator, may_flip: bool) -> Image.Image:
    area, stretch = rng.uniform(_LEAST_AREA, 1), _MOST_STRETCH ** rng.uniform(-1, 1)
    width = math.ceil(picture.width * min(math.sqrt(area * stretch), 1))
    height = math.ceil(picture.height * min(math.sqrt(area / stretch), 1))
    left, top = (int(rng.integers(spare + 1)) for spare in (picture.width - width, picture.height - height))
    crop = picture.crop((left, top, left + width, top + height))
    return ImageOps.mirror(crop) if may_flip and rng.random() < 0.5 else crop


def sample_picture() -> bytes:
    """A PNG of noise. It is a strip, because processors that cut a picture into tiles make the fewest of one."""
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (56, 224, 3), np.uint8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def thumbnail_url(*files: bytes) -> str:
    """The pictures side by side, with none of their metadata, such as where a photograph was taken."""
    pictures = [decode_picture(data, _THUMBNAIL) for data in files]
    for picture in pictures:
        picture.thumbnail(_THUMBNAIL)
    edges = np.cumsum([0, *(picture.width + _GAP for picture in pictures)]).tolist()
    sheet = Image.new("RGB", (edges[-1] - _GAP, max(picture.height for picture in pictures)), "white")
    for picture, left in zip(pictures, edges, strict=False):
        sheet.paste(picture, (left, 0))
    sheet.save(file := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
