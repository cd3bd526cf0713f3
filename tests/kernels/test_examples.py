import base64
import contextlib
from random import Random

import numpy as np
import pytest

import opserve
import opserve_kernels as kernels
from opserve import FixedLenFeature, FixedLenSequenceFeature, RaggedFeature, VarLenFeature
from tests import protos
from tests.protos import field
from tests.record_files import examples
from tests.references import assert_same


def lists(*feature_lists):
    return kernels.encode_examples([{"feature_lists": each} for each in feature_lists])


def plain(result):
    """A composite as a list of its parts, each as nested lists."""
    if isinstance(result, np.ndarray):
        return result.tolist()
    return list(map(plain, result if isinstance(result, list) else vars(result).values()))


RECORDS = examples(
    {"n": [1, 2, 3, 4], "f": 0.5, "s": b"x\0", "label": 1},
    {"n": {"int64": []}, "f": {}},
    {"n": [5, -6], "f": 2, "s": b"\xff"},
)
SEQUENCES = lists({"t": [[1], [2, 3], {}], "u": [0.5, 1.5]}, {}, {"t": [[4]], "u": [2.5]})


@pytest.mark.parametrize(
    ("key", "spec", "expected"),
    [
        ("f", FixedLenFeature([], opserve.float32, -1), [0.5, -1, 2]),
        ("s", FixedLenFeature([1], opserve.string, [""]), [[b"x\0"], [b""], [b"\xff"]]),
        ("absent", {"dtype": "int64", "shape": [1, 2], "default": 7}, [[[7, 7]]] * 3),
        ("n", RaggedFeature(np.int64), [[1, 2, 3, 4, 5, -6], [[0, 4, 4, 6]]]),
        ("f", VarLenFeature("float32"), [[[0, 0], [2, 0]], [0.5, 2], [3, 1]]),
        (
            "s",
            FixedLenSequenceFeature([], "bytes", True),
            [[[b"x\0"], [b""], [b"\xff"]], [1, 0, 1]],
        ),
        (
            "n",
            FixedLenSequenceFeature([2], "int64", default_value=9),
            [[[[1, 2], [3, 4]], [[9, 9], [9, 9]], [[5, -6], [9, 9]]], [2, 0, 1]],
        ),
    ],
)
def test_specs(api, key, spec, expected):
    assert plain(api.parse_examples(RECORDS, {key: spec}).features[key]) == expected
    assert api.parse_examples([], {key: spec}).features[key] is not None


@pytest.mark.parametrize(
    ("key", "spec", "expected"),
    [
        ("t", RaggedFeature("int64"), [[1, 2, 3, 4], [[0, 3, 3, 4], [0, 1, 3, 3, 4]]]),
        (
            "t",
            VarLenFeature("int64"),
            [[[0, 0, 0], [0, 1, 0], [0, 1, 1], [2, 0, 0]], [1, 2, 3, 4], [3, 3, 2]],
        ),
        (
            "u",
            {"dtype": "float32", "allow_missing": True},
            [[[0.5, 1.5], [0, 0], [2.5, 0]], [2, 0, 1]],
        ),
    ],
)
def test_specs_of_feature_lists(api, key, spec, expected):
    assert (
        plain(api.parse_examples(SEQUENCES, feature_lists={key: spec}).feature_lists[key])
        == expected
    )


@pytest.mark.parametrize(
    ("kind", "first", "second", "wrong"),
    [
        ("row_lengths", [2, 0, 1], [1], [2**63 - 1, 2**63 - 1, 3]),
        ("row_splits", [0, 2, 2, 3], [0, 1], [1, 1]),
        ("row_starts", [0, 2, 2], [0], [1]),
        ("row_limits", [2, 2, 3], [1], [2, 1]),
        ("value_rowids", [0, 0, 2], [0], [-1]),
    ],
)
def test_partitions(api, kind, first, second, wrong):
    spec = {
        "r": {"type": "ragged", "dtype": "int64", "value_key": "v", "partitions": [{kind: "p"}]}
    }
    records = examples({"v": [1, 2, 3], "p": first}, {}, {"v": [4], "p": second})
    assert plain(api.parse_examples(records, spec).features["r"]) == [
        [1, 2, 3, 4],
        [[0, 3, 3, 4], [0, 2, 2, 3, 4]],
    ]
    with pytest.raises(opserve.InvalidArgument, match=f"record 3, key 'p': {kind} must"):
        api.parse_examples(records + examples({"v": [5], "p": wrong}), spec)


def test_sparse_sorts_and_checks_its_indices(api):
    spec = {"s": opserve.SparseFeature(["i", "j"], "v", "bytes", [3, 4])}
    records = examples({}, {"i": [2, 0], "j": [1, 3], "v": ["a", "b"]})
    assert plain(api.parse_examples(records, spec).features["s"]) == [
        [[1, 0, 3], [1, 2, 1]],
        [b"b", b"a"],
        [2, 3, 4],
    ]
    with pytest.raises(opserve.InvalidArgument, match="index 3 is outside size 3"):
        api.parse_examples(examples({"i": 3, "j": 0, "v": "a"}), spec)


def test_numbers_inside_bytes(api):
    value = np.int16([[1, 0], [256, 0]])
    shape = field(2, field(2, b"\x08\x02") * 2)
    stored = {
        "raw": value.tobytes(),
        "base64": base64.b64encode(value.tobytes()),
        "tensor": b"\x08\x05" + shape + field(4, value.tobytes()),
    }
    specs = {name: FixedLenFeature([-1, 2], np.int16, 7, decode=name) for name in stored}
    for found in api.parse_examples(examples(stored, {}), specs).features.values():
        assert_same(found, np.int16([value, [[7, 7], [7, 7]]]))
    with pytest.raises(opserve.InvalidArgument, match=r"record 1.*must agree on, found 4 bytes"):
        api.parse_examples(examples(stored, {"raw": b"1234"}), {"raw": specs["raw"]})


@pytest.mark.parametrize(
    ("records", "section", "key", "spec", "says"),
    [
        (RECORDS, "features", "s", {"dtype": "bytes"}, "record 1 has no key 's' "),
        (
            RECORDS,
            "features",
            "f",
            {"dtype": "float32"},
            "record 1 has the key 'f', but with no kind",
        ),
        (
            RECORDS,
            "features",
            "f",
            {"dtype": "int64"},
            "record 0, key 'f': expected int64.*float32",
        ),
        (
            RECORDS,
            "features",
            "n",
            {"dtype": "int64", "shape": [4], "default": 0},
            "record 1.*4 int64.*found 0",
        ),
        (RECORDS, "features", "lable", {"dtype": "int64"}, "did you mean 'label'"),
        (RECORDS, "feature_lists", "n", {"dtype": "int64"}, "under features"),
        (SEQUENCES, "features", "t", {"dtype": "int64"}, "under feature_lists"),
        (SEQUENCES[:1], "feature_lists", "t", {"dtype": "int64"}, "record 0, key 't', step 1"),
        (RECORDS, "features", "n", {"dtype": "int32"}, "not int32"),
        (RECORDS, "features", "n", {"dtype": "int64", "defualt": 1}, "did you mean 'default'"),
        (RECORDS, "features", "n", {"dtype": "int64", "default": 0.5}, "0.5 does not fit int64"),
        (RECORDS, "features", "n", {"dtype": "int64", "type": "raged"}, "did you mean 'ragged'"),
    ],
)
def test_errors_name_the_record_and_key(api, records, section, key, spec, says):
    with pytest.raises(opserve.InvalidArgument, match=says) as refusal:
        api.parse_examples(records, **{section: {key: spec}})
    assert refusal.value.field.startswith(f"{section}.{key}")


def test_has_feature(api):
    assert api.has_feature(RECORDS, "f").tolist() == [True, True, True]
    assert api.has_feature(RECORDS, "f", "float32").tolist() == [True, False, True]
    assert api.has_feature(SEQUENCES, "t", feature_list=True).tolist() == [True, False, True]


@pytest.mark.parametrize(
    "damaged",
    [
        RECORDS[0][:-1],
        RECORDS[0] + b"\0",
        b"plain text",
        field(1, field(1, field(1, b"\xff"))),
        b"\x0b" * 999,
    ],
)
def test_damage_names_the_record(api, damaged):
    for call in (api.decode_examples, lambda records: api.has_feature(records, "x")):
        with pytest.raises(opserve.DataLoss, match="record 1 "):
            call([b"", damaged])


def test_keys_must_be_utf8_even_when_unread_or_replaced():
    random = Random(0)
    for _ in range(2000):
        key = bytes(
            random.choices(
                b"a\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xe0\xed\xf0\xf4\xf5", k=random.randint(1, 4)
            )
        )
        record = field(1, field(1, field(1, key) + random.choice([b"", field(1, b"x")])))
        with contextlib.nullcontext() if protos.decode(record) else pytest.raises(opserve.DataLoss):
            kernels.has_feature([record], "x")


def test_many_keys_that_differ_only_in_the_middle():
    row = {f"a_long_prefix_{number:05}_and_a_suffix": {"int64": [number]} for number in range(3000)}
    assert kernels.decode_examples(examples(row, row)) == [{"features": row}] * 2


@pytest.mark.parametrize("dtype", [">i2", ">f4", ">i8", "<i2"])
def test_raw_numbers_in_either_byte_order(api, dtype):
    raw, order = np.array([1, 258, -3], dtype).tobytes(), {">": "big", "<": "little"}[dtype[0]]
    specs = {
        "a": FixedLenFeature([3], np.dtype(dtype), 7, decode="raw"),
        "b": {"shape": [3], "dtype": np.dtype(dtype), "decode": "base64", "default": 7},
        "c": FixedLenFeature([3], np.dtype(dtype).name, 7, decode="raw", byte_order=order),
    }
    records = examples({"a": raw, "b": base64.b64encode(raw), "c": raw}, {})
    for found in api.parse_examples(records, specs).features.values():
        assert_same(found, np.array([[1, 258, -3], [7] * 3], dtype[1:]))


def test_a_string_tensors_content(api):
    def parse(content):
        proto = b"\x08\x07" + field(2, field(2, b"\x08\x02")) + field(4, content)
        spec = {"t": FixedLenFeature([2], "bytes", decode="tensor")}
        return api.parse_examples(examples({"t": proto}), spec).features["t"].tolist()

    assert parse(b"\x02\x01abc") == [[b"ab", b"c"]]
    assert parse(b"\x00\xc8\x01" + b"\xff" * 200) == [[b"", b"\xff" * 200]]
    for content in (b"\x02\x02abc", b"\x01\x01abc", b"\x00", b"\xff" * 9 + b"\x01\x02a"):
        with pytest.raises(opserve.DataLoss, match="exactly 2 strings"):
            parse(content)


def test_specs_spelt_as_tensorflow_allows(api):
    records = examples({"n": [1, 2], "f": [0.5, 1.5], "raw": b"\0\1\2\xff"})
    specs = {
        b"n": FixedLenFeature(2, "int64"),
        "f": FixedLenSequenceFeature([], float, allow_missing=1),
        "absent": FixedLenFeature([], "int64", False),
        "raw": FixedLenFeature([4], bool, decode="raw"),
        "s": opserve.SparseFeature(b"n", b"f", "float", -1),
    }
    found = api.parse_examples(records, specs).features
    assert list(found) == list(specs)
    assert plain(found[b"n"]) == [[1, 2]] and plain(found["f"]) == [[[0.5, 1.5]], [2]]
    assert_same(found["absent"], np.int64([0]))
    assert found["raw"].tobytes() == b"\0\1\1\1"
    assert plain(found["s"]) == [[[0, 1], [0, 2]], [0.5, 1.5], [1, -1]]


@pytest.mark.parametrize("value", [b"\0\xc3\xa9" * 1_500_001, b"a" * 4_000_000 + b"\xff"], ids=len)
def test_long_values_are_printed_in_pieces(server, value):
    row = {"features": {"a": [b"x", value, b"y"], "n": 1}, "feature_lists": {"t": [value, {}]}}
    records = [base64.b64encode(r).decode() for r in kernels.encode_examples([row, {}])]
    decoded = server.http.post("/v1/examples/decode", json={"records": records}).json()
    assert kernels.decode_examples(kernels.encode_examples(decoded["examples"])) == (
        kernels.decode_examples(records)
    )
    spec = {"a": {"dtype": "bytes", "shape": [3, 1], "default": ""}}
    reply = server.http.post("/v1/examples/parse", json={"records": records, "features": spec})
    found = kernels.reshape(reply.json()["features"]["a"], [-1])
    assert found.tolist() == [b"x", value, b"y", b"", b"", b""]


def test_long_lists_of_numbers_are_printed_in_order(server):
    row = {"features": {"f": np.arange(150_000) / 2, "n": np.arange(150_000), "short": 0.5}}
    records = [base64.b64encode(r).decode() for r in kernels.encode_examples([row])]
    reply = server.http.post("/v1/examples/decode?int64=string", json={"records": records})
    assert reply.json()["examples"][0]["features"] == {
        "f": {"float32": [n / 2 for n in range(150_000)]},
        "n": {"int64": list(map(str, range(150_000)))},
        "short": {"float32": [0.5]},
    }
