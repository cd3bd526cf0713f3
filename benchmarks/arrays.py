"""Concat, split and round against NumPy: python -m benchmarks.arrays."""

import numpy as np

import opserve_kernels as kernels
from benchmarks.timing import print_row, print_table, race


def speedup(ours, theirs):
    np.testing.assert_array_equal(ours(), theirs())
    times = race({"ours": ours, "theirs": theirs})
    return times["theirs"] / times["ours"]


def measure(width):
    """Four parts of 1 MiB, joined along rows of `width` float32."""
    parts = list(np.random.default_rng(0).random((4, (1 << 18) // width, width), np.float32))
    whole = np.concatenate(parts, 1)
    print_row(
        width,
        speedup(lambda: kernels.concat(parts, 1), lambda: np.concatenate(parts, 1)),
        # np.split alone gives views, and we give arrays.
        speedup(
            lambda: kernels.split(whole, axis=1, num=4),
            lambda: [p.copy() for p in np.split(whole, 4, 1)],
        ),
        speedup(lambda: kernels.round(whole), lambda: np.rint(whole)),
    )


if __name__ == "__main__":
    print_table(["row width", "concat", "split", "round"])
    for width in (1, 2, 3, 4, 8, 16, 32, 128, 4096):
        measure(width)
