import numpy as np
import pytest

from opserve import InvalidArgument
from tests.references import DTYPES, assert_same, random_tensor


@pytest.mark.parametrize("dtype", DTYPES)
def test_split_and_the_gradient_undo_concat(api, rng, dtype):
    for _ in range(8):
        shape = list(rng.integers(0, 5, rank := rng.integers(1, 4)))
        axis, sizes = rng.integers(-rank, rank), rng.integers(0, 4, 3)
        shapes = [[size if i == axis % rank else n for i, n in enumerate(shape)] for size in sizes]
        parts = [random_tensor(rng, dtype, each) for each in shapes]
        whole = api.concat(parts, axis)
        assert_same(whole, np.concatenate(parts, axis))
        for part, back in zip(
            parts, api.split(whole, axis=axis, sizes=[*sizes[:2], -1]), strict=True
        ):
            assert_same(back, part)
            assert back.flags.writeable and not np.shares_memory(back, whole)
        first, second, third = api.concat_grad(whole, shapes, axis, [True, False, True])
        assert second is None
        assert_same(first, parts[0])
        assert_same(third, parts[2])


@pytest.mark.parametrize(
    ("op", "fields", "says"),
    [
        ("concat", {"inputs": []}, "at least one"),
        ("concat", {"inputs": [1, 2]}, "scalar"),
        ("concat", {"inputs": [[[1]], [[1, 2]]]}, r"inputs\[1\]: has shape \[1, 2\]"),
        ("concat", {"inputs": [np.ones(1, "i8"), np.ones(1, "f4")]}, "float32.*int64"),
        ("concat", {"inputs": [np.ones(1, "u1"), [300]]}, "300 does not fit uint8"),
        ("concat", {"inputs": [[1]], "axis": 1}, "outside -1 to 0"),
        ("split", {"input": [1] * 10, "num": 4}, "4 does not divide the 10"),
        ("split", {"input": [1, 2], "sizes": [-1, -1]}, "one -1"),
        ("split", {"input": [1, 2], "sizes": [3, -1]}, "add up to 3"),
        ("split", {"input": [1, 2], "sizes": [2], "num": 1}, "either num"),
        ("concat_grad", {"grad": [1, 2], "input_shapes": [[3]]}, r"join to \[3\]"),
        ("concat_grad", {"grad": [1], "input_shapes": [[1]], "needed": []}, "0 entries"),
        ("round", {"input": [True]}, "is bool"),
        ("round", {"input": np.array([b"x"])}, "is bytes"),
        ("round", {"input": np.ones(1, complex)}, "complex128"),
        ("cast", {"input": [1.0, np.nan], "dtype": "int8"}, r"NaN at \[1\]"),
        ("cast", {"input": ["1"], "dtype": "int8"}, "cannot cast bytes"),
        ("affine", {"input": [[1, 2]], "scale": [1, 2, 3]}, "or 2 for axis 1"),
        ("affine", {"input": np.ones(1, "f2"), "shift": 1e9}, "does not fit float16"),
        ("reshape", {"input": [1, 2, 3], "shape": [2, -1]}, "3 elements"),
        ("transpose", {"input": [[1]], "perm": [0, 0]}, "each of the 2 axes once"),
    ],
)
def test_refusals(api, op, fields, says):
    with pytest.raises(InvalidArgument, match=says):
        getattr(api, op)(**fields)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_round_sends_ties_to_even(api, dtype):
    x = np.array([0.5, 1.5, 2.5, -2.5, -0.3, 6e4, np.inf, np.nan], dtype)
    assert_same(api.round(x), np.array([0, 2, 2, -2, -0.0, 6e4, np.inf, np.nan], dtype))


def test_round_keeps_integers_and_scalars(api):
    assert_same(api.round([2**53 + 1]), [2**53 + 1])
    assert_same(api.round(2.5), 2.0)


@pytest.mark.parametrize("source", DTYPES[:-1])
def test_cast_truncates_and_saturates(api, rng, source):
    x = random_tensor(rng, source, [200])
    if x.dtype.kind == "f":
        with np.errstate(over="ignore"):
            edges = np.array([-1.9, 2.9, 255.5, 2**31, 2**63, 2.0**64, np.inf, -np.inf], source)
        x = np.append(x[~np.isnan(x)], edges)
    for target in DTYPES[1:9]:
        bounds = np.iinfo(target)
        expected = [int(min(max(value, bounds.min), bounds.max)) for value in x.tolist()]
        assert_same(api.cast(x, target), np.array(expected, target))
    assert_same(api.cast(x, bool), x != 0)


def test_affine_reshape_and_transpose(api):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert_same(
        api.affine(x, np.array([1.0, 10.0]), 0.5, axis=0),
        np.float32([[0.5, 1.5, 2.5], [30.5, 40.5, 50.5]]),
    )
    assert_same(api.affine(np.float32(2), 3), np.float32(6))
    assert_same(api.reshape(x, [-1, 2]), x.reshape(3, 2))
    assert_same(api.transpose(x, [-1, 0]), x.T)
