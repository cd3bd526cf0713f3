"""Plain float64 NumPy, sharing no code with the product."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def windows(x, sizes, pads, strides, dilations, fill=0.0):
    """[batch, *outputs, channels, *taps] of a channels-last input."""
    x = np.pad(x.astype(np.float64), [(0, 0), *pads, (0, 0)], constant_values=fill)
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True)]
    view = sliding_window_view(x, extents, axis=tuple(range(1, x.ndim - 1)))
    return view[tuple(slice(None, None, step) for step in [1, *strides, 1, *dilations])]


def conv(x, w, pads, strides, dilations, groups=1):
    """Channels last, with a filter in TensorFlow's order."""
    view = windows(x, w.shape[:-2], pads, strides, dilations)
    outer = view.shape[: x.ndim - 1]
    view = view.reshape(*outer, groups, w.shape[-2], -1)
    w = w.astype(np.float64).reshape(-1, w.shape[-2], groups, w.shape[-1] // groups)
    with np.errstate(invalid="ignore"):
        return np.einsum("...gct,tcgo->...go", view, w).reshape(*outer, -1)


def random_tensor(rng, dtype, shape):
    """Random bits, so that floats include NaN, infinities and subnormals."""
    count = int(np.prod(shape))
    if dtype == "bytes":
        strings = [rng.bytes(rng.integers(4)) + b"\0" * rng.integers(2) for _ in range(count)]
        return np.fromiter(strings, object, count).reshape(shape)
    if dtype == "bool":
        return rng.integers(2, size=shape).astype(bool)
    return np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype).reshape(shape)


def assert_same(actual, expected):
    """The same dtype, shape and values. Zeros must have the same sign, and NaN matches NaN."""
    expected = np.asarray(expected)
    np.testing.assert_array_equal(actual, expected, strict=True)
    if expected.dtype.kind == "f":
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(actual)[numbers], np.signbit(expected)[numbers])


DTYPES = [
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64", "bytes",
]  # fmt: skip
