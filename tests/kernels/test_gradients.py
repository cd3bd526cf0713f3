"""A convolution is linear in each tensor, so `sum(grad * conv(x, w))` checks both gradients."""

import numpy as np
import pytest

import opserve_kernels as kernels
from opserve_kernels.codegen import threads


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_each_gradient_is_the_adjoint_of_conv(api, rng, dtype):
    for _ in range(40):
        letters, groups = "DHW"[rng.integers(3) :], int(rng.choice([1, 1, 2, 5]))
        data_format = rng.choice([f"N{letters}C", f"NC{letters}"]).item()
        filter_format = rng.choice([f"{letters}IO", f"OI{letters}", f"O{letters}I"]).item()
        inputs, outputs = rng.choice([1, 1, 3, 20], 2)
        sizes = {"N": rng.integers(3), "C": groups * inputs} | {
            each: rng.integers(5, 8) for each in letters
        }
        windows = {"I": inputs, "O": groups * outputs} | {
            each: rng.integers(1, 4) for each in letters
        }
        attributes = rng.choice(
            [{"padding": "SAME"}, {"paddings": rng.integers(4, size=(len(letters), 2))}]
        )
        attributes |= {name: rng.integers(1, 3, len(letters)) for name in ("strides", "dilations")}
        attributes |= {"groups": groups, "data_format": data_format, "filter_format": filter_format}
        x, dx = rng.integers(-1, 2, (2, *map(sizes.get, data_format))).astype(float)
        w, dw = rng.integers(-1, 2, (2, *map(windows.get, filter_format))).astype(float)
        grad = rng.integers(-1, 2, kernels.conv(x, w, **attributes).shape)
        found = api.conv_grad(x.astype(dtype), grad.astype(dtype), w.astype(dtype), **attributes)
        assert found.input.dtype == found.filter.dtype == found.bias.dtype == dtype
        assert (found.input * dx).sum() == (kernels.conv(dx, w, **attributes) * grad).sum()
        assert (found.filter * dw).sum() == (kernels.conv(x, dw, **attributes) * grad).sum()
        others = tuple(at for at, letter in enumerate(data_format) if letter != "C")
        np.testing.assert_array_equal(found.bias, grad.sum(others))


def test_only_what_is_needed_is_given(api):
    found = api.conv_grad([[[1], [2], [3]]], [[[1], [-1]]], [[[1]], [[10]]], needed=["filter"])
    assert (found.input, found.filter.tolist(), found.bias) == (None, [[[-1]], [[-1]]], None)
    with pytest.raises(kernels.InvalidArgument, match=r"grad: .* but conv gives \[1, 2, 1\]"):
        api.conv_grad([[[1], [2], [3]]], [[[1]]], [[[1]], [[10]]])


def test_threads_change_no_bit(rng):
    x, grad = rng.standard_normal((2, 4, 30, 30, 96), np.float32)
    w, results, usual = rng.standard_normal((3, 3, 96, 96), np.float32), [], threads.size()
    for count in (1, 3, usual):
        threads.set_size(count)
        results.append(
            [each.tobytes() for each in vars(kernels.conv_grad(x, grad, w, paddings=1)).values()]
        )
    assert results[0] == results[1] == results[2]
