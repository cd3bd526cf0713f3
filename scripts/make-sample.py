"""Writes the web page's sample file: small pictures of shapes, drawn here from a seed."""

import struct
import zlib
from pathlib import Path

import numpy as np

import opserve_kernels as kernels

SHAPES = {
    "disc": lambda x, y: np.hypot(x, y),
    "square": lambda x, y: np.maximum(abs(x), abs(y)),
    "diamond": lambda x, y: abs(x) + abs(y),
}
COLOURS = {"indigo": (79, 70, 229), "teal": (13, 148, 136), "amber": (217, 119, 6)}


def png(pixels):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", *pixels.shape[1::-1], 8, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [b"IHDR" + header, b"IDAT" + rows, b"IEND"]))


def example(number, rng):
    label, colour = int(rng.choice(3, p=[0.5, 0.3, 0.2])), rng.choice(list(COLOURS)).item()
    shape, radius, centre = list(SHAPES)[label], rng.normal(12, 2.5), rng.integers(18, 30, 2)
    y, x = np.indices((48, 48)) - centre[:, None, None]
    pixels = np.where((SHAPES[shape](x, y) < radius)[..., None], COLOURS[colour], (241, 245, 249))
    features = {"id": 2**60 + number, "image": png(pixels.astype(np.uint8)), "label": label}
    features |= {"radius": round(radius, 1), "centre": centre, "shape": shape}
    tags = [colour, "large"][: 1 + int(radius > 14)]
    return {"features": features | ({"tags": tags} if rng.random() < 0.8 else {})}


rng = np.random.default_rng(0)
target = Path(__file__).parent.parent / "app/opserve_app/static/sample.tfrecord"
kernels.write_tfrecord(target, kernels.encode_examples([example(n, rng) for n in range(120)]))
