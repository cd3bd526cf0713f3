"""The shortcut for long lists gives what the ordinary reader gives, errors included."""

import json
import random
from contextlib import suppress

import numpy as np
import pytest

from opserve_schema.errors import OpserveError
from opserve_schema.model import read
from opserve_schema.ops.arrays import Reshape
from opserve_schema.tensors import long_lists, wire
from opserve_schema.tensors.tensor import Sources
from tests.references import DTYPES

pytest.importorskip("simdjson")

ODD = ["-0", "-0.0", "1.0", "1.5", "300", "-1", "1e39", "1e999", "1e-999", "NaN", '"NaN"', "true"]
ODD += ["null", "[]", "[1]", "{}", "", "01", "1,2", "]", str(2**53 + 1), str(2**63), str(2**64)]
ODD += [str(2**60 + 2**36 + 1)]  # reaches another float32 if it skips float64

KEYS = ("input", "data")


def outcome(text, keys):
    try:
        decoded = wire.decode(memoryview(text), None, keys)
        sources = Sources(None, decoded.infinities_are_overflow)
        array = read(Reshape, decoded.document, sources).input.data
    except OpserveError as error:
        return type(error), str(error)
    return array.dtype, array.shape, repr(array.tolist())


@pytest.mark.parametrize("size", [0, 9, 9999])
def test_agrees_with_the_ordinary_reader(monkeypatch, size):
    monkeypatch.setattr(long_lists, "_SLICE", size)
    rng, shortcuts = random.Random(size), 0

    def nested(shape, number):
        if not shape:
            return rng.choice(ODD) if rng.random() < 0.05 else number()
        size = shape[0] + (rng.random() < 0.02) * rng.choice([-1, 1])
        return "[" + ", ".join(nested(shape[1:], number) for _ in range(size)) + "]"

    for _ in range(2000):
        number = rng.choice([lambda: str(rng.randrange(100)), lambda: repr(rng.gauss(0, 99))])
        shape = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
        data = "[" + " " * 2048 + nested(shape, number)[1:]
        tensor = rng.choice([data, f'{{"data": {data}, "dtype": "{rng.choice(DTYPES)}"}}'])
        text = f'{{"shape": [-1, 1], "input": {tensor}{rng.choice("}}}}}}},")}'.encode()
        assert outcome(text, KEYS) == outcome(text, ()), text
        with suppress(OpserveError):
            shortcuts += "numbers of shape" in repr(long_lists.parse_with_tensors(text, KEYS))
    assert shortcuts > 500


def test_long_lists_over_http(server, rng):
    x = rng.standard_normal((3, 500, 2), np.float32)
    steps = [
        {"name": "a", "op": "concat", "inputs": [{"dtype": "float32", "data": x.tolist()}] * 2}
    ]
    reply = server.http.post("/v1/pipeline", json={"steps": steps, "outputs": ["a"]}).json()
    assert np.array_equal(np.float32(reply["outputs"]["a"]["data"]), np.concatenate([x, x]))


def test_a_feature_named_like_a_tensor_stays_a_feature(server, client):
    body = {"examples": [{"features": {"data": list(range(999)), "dtype": "float32"}}]}
    records = server.http.post("/v1/examples/encode", content=json.dumps(body)).json()["records"]
    assert client.decode_examples(records)[0]["features"]["data"] == {"int64": list(range(999))}
