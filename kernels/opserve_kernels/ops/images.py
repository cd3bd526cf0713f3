"""Decodes images with Pillow, which lets go of the GIL while it does."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from opserve_host.memory import aligned_empty, check_fits
from opserve_kernels.codegen.jit import no_fork
from opserve_schema import budget
from opserve_schema.errors import DataLoss, InvalidArgument, TooLarge, brief, within
from opserve_schema.ops.images import DecodeImage
from opserve_schema.tensors.dtypes import Array

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF")  # Pillow has more, some of which run programs
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_BYTES_PER_PIXEL = 16  # Pillow's four, for the decoded, turned and converted image and ours


def decode_image(op: DecodeImage) -> Array:
    batch = np.empty((0, *(op.size or (0, 0)), op.channels), np.uint8)
    for index, file in enumerate(op.input):
        with within("input", index):
            with budget.scratch(), _pillow(file):
                pixels = _decode(file, op)
            if index and pixels.shape != batch.shape[1:]:
                raise InvalidArgument(
                    f"is {list(pixels.shape[:2])}, but the first image is "
                    f"{list(batch.shape[1:3])}; give a size"
                )
        if not index:
            budget.spend_on(shape := (len(op.input), *pixels.shape), 1)
            check_fits(budget.elements(shape))
            batch = aligned_empty(shape, pixels.dtype)
        batch[index] = pixels
    return batch


def _decode(file: bytes, op: DecodeImage) -> Array:
    from PIL import Image, ImageOps

    image: Any = Image.open(io.BytesIO(file), formats=_FORMATS)  # which reads only the header
    height, width = op.size or (0, 0)
    # Resizing goes through an image of the old height and the new width.
    for shape in (image.size, (max(height, *image.size), width)):
        budget.spend_on(shape, _BYTES_PER_PIXEL)
        check_fits(budget.elements(shape) * _BYTES_PER_PIXEL)
    if op.upright:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode != _MODES[op.channels]:
        image = image.convert(_MODES[op.channels])
    if op.size:
        resize: Any = ImageOps.fit if op.fit == "crop" else Image.Image.resize
        image = resize(image, (width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(image.height, image.width, op.channels)


@contextmanager
def _pillow(file: bytes) -> Iterator[None]:
    """Imports Pillow when it is first needed, and turns its errors into ours."""
    with no_fork:
        from PIL import Image, ImageOps, UnidentifiedImageError  # noqa: F401
    try:
        yield
    except Image.DecompressionBombError as error:
        raise TooLarge(str(error)) from None
    except UnidentifiedImageError:
        raise DataLoss(
            f"is not a JPEG, PNG, WebP, BMP or GIF file; it starts with {brief(file[:12])}"
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise DataLoss(f"is a damaged image: {error}") from None
