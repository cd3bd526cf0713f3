"""Writes boxes@3 here: three uneven shards of JPEG images, each with up to four boxes in it."""

import io

import numpy as np
from PIL import Image, ImageDraw

import opserve_kernels as kernels

rng = np.random.default_rng(0)


def example(number):
    picture = Image.new("RGB", rng.integers(48, 96, 2).tolist())
    corners = rng.uniform(0, 0.75, (rng.integers(5), 2))
    boxes = np.hstack([corners, corners + 0.25])
    for box in boxes:
        ImageDraw.Draw(picture).rectangle((box * (picture.size * 2)).tolist(), "white")
    picture.save(file := io.BytesIO(), "JPEG")
    return {"features": {"id": number, "image": file.getvalue(), "boxes": boxes}}


for shard, numbers in enumerate([range(23), range(23, 140), range(140, 201)]):
    records = kernels.encode_examples([example(number) for number in numbers])
    kernels.write_tfrecord(f"boxes-{shard:05}-of-00003", records)
