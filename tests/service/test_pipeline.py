import numpy as np
import pytest

import opserve
import opserve_kernels as kernels
from tests.plans import step
from tests.references import assert_same

START = {"name": "a", "op": "split", "input": [1.5, 2.5], "num": 2}


def test_references_into_lists_and_features(api):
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
    found = api.pipeline(steps, ["b", "c", "a/0", "p/features/x/y/row_splits/0"])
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
def test_errors_name_the_step(api, second, output, says):
    with pytest.raises(opserve.InvalidArgument, match=says):
        api.pipeline([START, second], [output])


def test_bare_nan_and_numpy_scalars_mean_what_they_do_alone(api):
    steps = [step("a", "round", [np.nan]), step("b", "round", np.float32(1.5))]
    steps.append(step("c", "concat", inputs=[[-np.inf], [np.inf]]))
    found = api.pipeline(steps, ["a", "b", "c"])
    assert_same(found["a"], [np.nan])
    assert_same(found["b"], np.float32(2))
    assert_same(found["c"], [-np.inf, np.inf])


def test_a_scale_from_an_earlier_step_is_converted(api):
    steps = [step("s", "round", [2, 3]), step("y", "affine", np.ones(2, "f4"), scale={"from": "s"})]
    assert_same(api.pipeline(steps, ["y"])["y"], np.float32([2, 3]))


def test_a_failure_while_running_names_its_step(api):
    steps = [step("a", "unary", [1.0, -1.0], function="sqrt"), step("b", "cast", "a", dtype="int8")]
    with pytest.raises(
        opserve.InvalidArgument, match=r"steps\[1\].input: in step 'b'.*NaN at \[1\]"
    ):
        api.pipeline(steps, ["b"])


def test_a_repeated_request_finds_its_plan(server, client, rng):
    weights = [opserve.Cached(rng.random((3, 8, 8), np.float32)) for _ in range(2)]

    def plans_made(x, w):
        steps = [step("a", "affine", x, scale=2), step("b", "conv", "a", filter=w, bias=[1] * 8)]
        before = server.metric("opserve_plans_total")
        assert_same(client.pipeline(steps, ["b"])["b"], kernels.conv(2 * x, w, bias=[1] * 8))
        return server.metric("opserve_plans_total") - before

    first, second = rng.random((2, 1, 9, 8), np.float32)
    assert plans_made(first, weights[0]) == 1
    assert plans_made(second, weights[0]) == 0
    assert plans_made(second[:, 1:], weights[0]) == plans_made(second, weights[1]) == 1
