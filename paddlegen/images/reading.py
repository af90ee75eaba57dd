"""Opens images in the forms that people have them in, and gives each as upright RGB."""

import base64
import binascii
import contextlib
import io
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from paddlegen.errors import InputError, MissingDependencyError, PaddlegenError

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 64_000_000  # an A4 page at 600 dpi has 35 million
# Pillow knows many more, of which some start other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "GIF", "BMP")
_ORIENTATION = 0x0112  # EXIF's tag
_TURNS = dict(
    enumerate(
        ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"), 2
    )
)
_DATA_URL = re.compile(r"\s*data:([^,]{0,200}),", re.IGNORECASE)
_ADDRESS = re.compile(r"\s*[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def _pillow() -> Any:
    try:
        import PIL.Image
    except ImportError:
        raise MissingDependencyError("Images need Pillow. Install paddlegen's `vision` extra.") from None
    return PIL


def data_of(url: str) -> bytes | None:
    """The bytes of a `data:` URL, or None for any other text. Its media type is not trusted, and so not read."""
    if not (header := _DATA_URL.match(url)):
        return None
    if not header[1].lower().rstrip().endswith("base64"):
        raise InputError("A data: URL must be in base64, as in data:image/png;base64,...")
    return from_base64(url[header.end() :])


def from_base64(text: str) -> bytes:
    """Takes line breaks, missing padding and the URL-safe alphabet too."""
    digits = text.encode("ascii", "replace").translate(None, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except binascii.Error as error:
        raise InputError(f"Its data is not base64: {error}.") from None


class ImageSource:
    """A PIL image, an array, a path, a file's bytes or a `data:` URL. Making one checks it, and decodes no pixel."""

    def __init__(self, given: Any, name: str, folder: str = "") -> None:
        self.name = name
        with self.blamed():
            if isinstance(given, str) and (data := data_of(given)) is not None:
                given = data
            elif isinstance(given, str) and _ADDRESS.match(given):
                raise InputError(f"paddlegen fetches no address. Download {given[:80]} yourself, and pass its file.")
            elif isinstance(given, str | os.PathLike):
                path = os.path.join(folder, os.path.expanduser(given))
                self.name = f"{name} ({path[:200]})"
                with open(path, "rb") as file:
                    given = file.read()
            elif isinstance(given, np.ndarray):
                given = _from_array(given)
            self._given = given
            image = self._open()
            _check_size(*image.size)
            if image is not given:
                _check_file(image)

    def decode(self) -> "Image":
        with self.blamed():
            return _upright_rgb(self._open())

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns any failure into a refusal that names this image."""
        pillow = _pillow()
        try:
            yield
        except PaddlegenError as error:
            raise InputError(f"{self.name}: {error}") from None
        except pillow.UnidentifiedImageError:
            raise InputError(
                f"{self.name} is no PNG, JPEG, WebP, TIFF, GIF or BMP, or its header is damaged."
            ) from None
        except (pillow.Image.DecompressionBombError, pillow.Image.DecompressionBombWarning):
            raise InputError(f"{self.name}: It has more than the {MOST_PIXELS:,} pixels that are allowed.") from None
        except Exception as error:  # Pillow's decoders raise many kinds
            if isinstance(error, OSError) and error.filename is not None:
                raise InputError(f"{self.name} cannot be read: {error.strerror}.") from None
            raise InputError(f"{self.name} is damaged: {str(error).rstrip('.') or type(error).__name__}.") from None

    def _open(self) -> "Image":
        given, pillow = self._given, _pillow()
        if isinstance(given, bytes | bytearray):
            return pillow.Image.open(io.BytesIO(given), formats=_FORMATS)
        if not isinstance(given, pillow.Image.Image):
            raise InputError(f"An image is a PIL image, an array, a path, bytes or a data: URL, not {given!r:.60}.")
        return given


def _from_array(array: np.ndarray) -> "Image":
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise InputError(f"An array must be uint8 [height, width, 3 or 4], not {array.dtype} {list(array.shape)}.")
    return _pillow().Image.fromarray(array)


def _check_size(width: int, height: int) -> None:
    if not width * height:
        raise InputError("It has no pixels.")
    if width * height > MOST_PIXELS:
        raise InputError(f"It has {width} x {height} pixels, more than the {MOST_PIXELS:,} that are allowed.")


def _check_file(image: "Image") -> None:
    # A phone's JPEG may carry a preview or a depth map as a further frame, which Pillow calls MPO.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        raise InputError("It has several pages or frames. Give each as an image of its own.")
    image.verify()  # a PNG's checksums


def _upright_rgb(image: "Image") -> "Image":
    pillow = _pillow()
    if image.mode in ("I", "F"):
        raise InputError("Its pixels are signed or 32-bit numbers, which have no fixed white. Save it in 8 or 16 bits.")
    image.load()  # which turns a TIFF, and drops its orientation
    # Not `exif_transpose`, which also writes the EXIF data again, and fails on odd tags that do not matter here.
    if (turn := _TURNS.get(image.getexif().get(_ORIENTATION, 1))) is not None:
        image = image.transpose(pillow.Image.Transpose[turn])
    if image.mode.startswith("I;16"):
        # Pillow would clip these at 255, and so make nearly all of them white.
        wide = np.asarray(image)
        image = pillow.Image.fromarray(
            np.where(wide == image.info.get("transparency"), 255, wide >> 8).astype(np.uint8)
        )
    if image.has_transparency_data:
        image = pillow.Image.alpha_composite(pillow.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
