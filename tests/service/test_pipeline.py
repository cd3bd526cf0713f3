import numpy as np
import pytest

import opserve
import opserve_kernels as kernels


def step(name, op, source, **fields):
    return {"name": name, "op": op, "input": {"from": source}, **fields}


START = {"name": "a", "op": "split", "input": [1.5, 2.5], "num": 2}


def test_references_into_lists_and_features(client):
    records = kernels.encode_examples([{"features": {"x/y": [1, 2]}}])
    assert records[0].decode(), "a record that is also text must not be taken for base64"
    parse = {"name": "p", "op": "parse_examples", "records": records}
    parse["features"] = {"x/y": opserve.RaggedFeature(opserve.int64)}
    steps = [
        START,
        parse,
        step("b", "round", "a/1"),
        step("c", "cast", "p/features/x/y/values", dtype=np.uint8),
    ]
    found = client.pipeline(steps, ["b", "c", "a/0", "p/features/x/y/row_splits/0"])
    assert [each.tolist() for each in found.values()] == [[2], [1, 2], [1.5], [0, 2]]


AMBIGUOUS = {"k": {"type": "ragged", "dtype": "int64"}, "k/values": {"dtype": "int64"}}


@pytest.mark.parametrize(
    ("second", "output", "says"),
    [
        (
            step("b", "round", "c"),
            "b",
            r"steps\[1\].input: in step 'b', no earlier step is named 'c'",
        ),
        (step("b", "round", "b"), "b", "no earlier step"),
        (step("b", "round", "a"), "b", r"gives no 'a', but \['a/0', 'a/1'\]"),
        (step("b", "round", "a/0"), "bb", r"outputs\[0\]: .*did you mean 'b'"),
        (step("a", "round", "a/0"), "a", "is taken"),
        (step("b/c", "round", "a/0"), "a", "letters, digits"),
        (step("b", "rund", "a/0"), "b", "in step 'b'.*did you mean 'round'"),
        (step("b", "reshape", "a/0", shape=[2]), "b", r"steps\[1\].shape: in step 'b'"),
        (
            {"name": "b", "op": "parse_examples", "records": [], "features": AMBIGUOUS},
            "b/features/k/values",
            "two tensors",
        ),
    ],
)
def test_errors_name_the_step(client, second, output, says):
    with pytest.raises(opserve.InvalidArgument, match=says):
        client.pipeline([START, second], [output])
