from types import SimpleNamespace

import numpy as np
import pytest

import opserve_kernels as kernels


def reproduced(x, w, b, match):
    taps = [at for at, letter in enumerate(match.arguments["filter_format"]) if letter not in "IO"]
    return kernels.conv(x, np.flip(w, taps) if match.flipped else w, bias=b, **match.arguments)


def test_random_convolutions_are_recognised(rng):
    for _ in range(60):
        letters, groups = "DHW"[rng.integers(3) :], int(rng.choice([1, 1, 2, 4]))
        data_format = rng.choice([f"N{letters}C", f"NC{letters}"]).item()
        filter_format = rng.choice([f"{letters}IO", f"OI{letters}", f"O{letters}I"]).item()
        sizes = {"N": 1, "C": 4} | {each: rng.integers(9, 20) for each in letters}
        windows = {"I": 4 // groups, "O": 8} | {each: rng.integers(1, 5) for each in letters}
        attributes = rng.choice(
            [{}, {"padding": "SAME"}, {"paddings": rng.integers(3, size=(len(letters), 2))}]
        )
        attributes |= {
            "strides": rng.integers(1, 4, len(letters)),
            "dilations": rng.integers(1, 3, len(letters)),
        }
        attributes |= {"groups": groups, "data_format": data_format, "filter_format": filter_format}
        attributes |= {"activation": rng.choice([None, None, "relu"])}
        x, w, b = (
            rng.standard_normal(shape, np.float32)
            for shape in ([*map(sizes.get, data_format)], [*map(windows.get, filter_format)], 8)
        )
        y = reproduced(x, w, b, SimpleNamespace(arguments=attributes, flipped=rng.random() < 0.3))
        found = kernels.diagnose_conv(x, w, y, b)
        assert found.matches and not found.closest, attributes
        for match in found.matches:
            np.testing.assert_allclose(reproduced(x, w, b, match), y, atol=1e-4)


@pytest.fixture
def layer(rng):
    x, w = rng.standard_normal((1, 24, 24, 3)), rng.standard_normal((3, 3, 3, 8))
    return x, w, kernels.conv(x, w, padding="SAME", strides=2)


def test_a_match_is_spelt_as_a_person_would(api, layer):
    (match,) = api.diagnose_conv(*layer).matches
    assert (match.arguments["padding"], match.arguments["strides"], match.flipped) == (
        "SAME",
        [2, 2],
        False,
    )


@pytest.mark.parametrize(
    ("where", "spoil", "says"),
    [
        (
            "border",
            lambda x, w, y: kernels.conv(
                np.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)], "edge"), w, strides=2
            ),
            "last 1 along H, last 1 along W",
        ),
        ("channel", lambda x, w, y: y * (np.arange(8) != 7), "channel 7"),
        ("bias", lambda x, w, y: y + np.arange(8), "bias"),
        (
            "scattered",
            lambda x, w, y: y + (np.arange(y.size) == 500).reshape(y.shape),
            "[0, 5, 2, 4]",
        ),
        ("everywhere", lambda x, w, y: y.round(1), "lower precision"),
    ],
)
def test_the_closest_says_where_the_errors_lie(api, layer, where, spoil, says):
    found = api.diagnose_conv(*layer[:2], spoil(*layer))
    assert not found.matches and found.closest.arguments["padding"] == "SAME"
    assert found.closest.where == where and says in found.closest.text


def test_shapes_that_no_convolution_joins(layer):
    x, w, y = layer
    assert "No convolution" in str(kernels.diagnose_conv(x, w, y[..., :5]))
    with pytest.raises(kernels.InvalidArgument, match=r"output: .* needs 4 axes"):
        kernels.diagnose_conv(x, w, y[0])


def test_bare_lists_and_an_output_of_noise(api, layer, rng):
    assert api.diagnose_conv(
        [[[1], [2], [3], [4]]], [[[1]], [[10]], [[100]]], [[[321], [43]]]
    ).matches
    x, w, y = layer
    closest = api.diagnose_conv(x, w, rng.standard_normal(y.shape)).closest
    assert closest.where == "everywhere" and closest.arguments["dilations"] == [1, 1]
