"""Notes and errors point the right way."""

import re

import numpy as np
import pytest

import opserve_kernels as kernels

TORCH = {"data_format": "NCHW", "filter_format": "OIHW"}


def notes(*shapes, **attributes):
    return "\n".join(kernels.explain_conv(*shapes, **attributes).notes)


def test_notes_apply_and_no_others():
    assert "SAME would pad 2 and 3" in notes(
        (1, 3, 224, 224), (64, 3, 7, 7), strides=2, paddings=3, **TORCH
    )
    assert notes((1, 32, 32, 3), (3, 3, 3, 32), paddings=1) == ""
    assert "also fits OIHW" in notes((1, 64, 64, 3), (32, 3, 3, 3))
    assert "inputs 0, 3 and 6 are never read" in notes(
        (1, 8, 1), (3, 1, 1), strides=2, dilations=3, paddings=1
    )


def test_the_inputs_called_unread_are_those_without_a_gradient(rng):
    for _ in range(200):
        x, w = np.ones((1, rng.integers(7, 11), 1)), np.ones((rng.integers(1, 4), 1, 1))
        attributes = {name: rng.integers(1, 4) for name in ("strides", "dilations")} | {
            "paddings": rng.integers(3)
        }
        grad = np.ones_like(kernels.conv(x, w, **attributes))
        unread = np.flatnonzero(kernels.conv_grad(x, grad, w, **attributes).input == 0).tolist()
        text = notes(x.shape, w.shape, **attributes)
        listed = re.findall(r"\d+", "".join(re.findall(r", inputs? (.*) never read", text)))
        last = sum(map(int, re.findall(r"the last (\d+)", text)))
        assert "more" in text or [*map(int, listed), *range(x.size - last, x.size)] == unread


@pytest.mark.parametrize(
    ("shapes", "attributes", "says"),
    [
        ([(1, 8, 8, 4), (3, 3, 1, 6)], {"groups": 3}, "groups: 3 does not divide the input's 4"),
        ([(224, 224, 3), (7, 7, 3, 64)], {}, "input_shape: .*batch axis.*1, 224, 224, 3"),
        ([(1, 3, 224, 224), (64, 3, 7, 7)], {}, "data_format NCHW and filter_format OIHW"),
        ([(1, None, 8, 3), (3, 3, 3, 8)], {}, r"input_shape\[1\]"),
    ],
)
def test_an_error_names_the_real_cause(api, shapes, attributes, says):
    with pytest.raises(kernels.InvalidArgument, match=says):
        api.explain_conv(*shapes, **attributes)


def test_a_free_batch_size_and_the_largest_sizes(api):
    assert api.explain_conv((None, 8, 8, 3), (3, 3, 3, 4)).output_shape == [None, 6, 6, 4]
    most = 2**31 - 1
    assert api.explain_conv((1, most, most, 3), (1, 1, 3, 64)).flops == 2 * most**2 * 3 * 64


@pytest.mark.parametrize(
    ("typed", "hint"),
    [("input_dilations", None), ("dilation", "dilations"), ("group", "groups"), ("kernel", None)],
)
def test_only_near_names_are_suggested(server, typed, hint):
    error = server.http.post("/v1/conv", json={"input": [], "filter": [], typed: 1}).json()["error"]
    assert re.findall(r"did you mean '(\w+)'", error) == [hint] * bool(hint)


def test_pools_and_transposed_layers_are_explained(api):
    pool = api.explain_pool((1, 112, 112, 64), "max", 3, strides=2, padding="SAME")
    assert (pool.output_shape, pool.pads) == ([1, 56, 56, 64], [[0, 1], [0, 1]])
    assert "uneven" in pool.notes[0] and len(pool.layers) == 4
    up = api.explain_conv_transpose((1, 14, 14, 64), (3, 3, 32, 64), strides=2, padding="SAME")
    assert up.output_shape == [1, 28, 28, 32] and "crop it afterwards" in up.notes[0]
