"""TensorFlow Serving's REST API. The expected shapes of messages are those of its documentation."""

import base64
import json

import numpy as np
import pytest

import opserve_kernels as kernels
from tests.servers import Server
from tests.service.folders import picture, write_models

RED = {"b64": base64.b64encode(picture("red")).decode()}
ROWS = [{"difference": [2, 2], "second": [1, 2]}, {"difference": [0, 0], "second": [5, 6]}]
COLUMNS = {"difference": [[2, 2], [0, 1]], "second": [[1, 2]]}


def predict(server, model, request):
    return server.http.post(f"/v1/models/{model}:predict", content=json.dumps(request))


@pytest.mark.parametrize(
    ("model", "asked", "expected"),
    [
        ("times", {"instances": [1.0, 2]}, {"predictions": [10, 20]}),
        ("times/versions/2", {"instances": [{"x": 1}, {"x": 2}]}, {"predictions": [2, 4]}),
        ("times", {"inputs": [1], "signature_name": "serving_default"}, {"outputs": [10]}),
        ("times", {"inputs": {"x": [1]}, "id": "KServe's clients add fields"}, {"outputs": [10]}),
        ("pair", {"instances": [{"a": [3, 4], "b": [1, 2]}, {"b": [5, 6], "a": [5, 6]}]},
         {"predictions": ROWS}),
        ("pair", {"inputs": {"a": [[3, 4], [1, 3]], "b": [[1, 2]]}}, {"outputs": COLUMNS}),
        ("colour", {"instances": [RED, RED]}, {"predictions": [[255, 0, 0]] * 2}),
        ("colour", {"instances": [{"image": RED}]}, {"predictions": [[255, 0, 0]]}),
        ("echo é", {"inputs": {"b64": "aGk="}},
         {"outputs": {"plain": ["hi"], "raw_bytes": [{"b64": "aGk="}]}}),
    ],
)  # fmt: skip
def test_rows_and_columns(serving, model, asked, expected):
    assert predict(serving, model, asked).json() == expected


def test_values_that_are_not_finite_are_bare_words(serving):
    reply = predict(serving, "times", {"instances": [np.nan, -np.inf]})
    assert reply.text == '{"predictions":[NaN,-Infinity]}'


def test_long_rows_and_serialized_examples(serving, rng):
    a, b = rng.integers(99, size=(2, 3, 2000))
    rows = [{"a": x.tolist(), "b": y.tolist()} for x, y in zip(a, b, strict=True)]
    found = predict(serving, "pair", {"instances": rows}).json()["predictions"]
    assert [row["difference"] for row in found] == (a - b).tolist()
    rows[1]["a"].pop()
    assert "instances.a: is ragged" in predict(serving, "pair", {"instances": rows}).text
    (record,) = kernels.encode_examples([{"features": {"levels": [1, 2, 4, 8]}}])
    reply = predict(serving, "records", {"inputs": [{"b64": base64.b64encode(record).decode()}]})
    assert reply.json()["outputs"]["score"] == [[[45], [0]]]


@pytest.mark.parametrize(
    ("model", "asked", "status", "says"),
    [
        ("half", {"instances": [1]}, 404, "no model 'half'"),
        ("times/versions/3", {"instances": [1]}, 404, "but ['2', '10']"),
        ("times", {"instances": [1], "inputs": [1]}, 422, "either instances or inputs"),
        ("times", [1], 422, "either instances or inputs"),
        ("times", {"instances": []}, 422, "at least one"),
        ("times", {"instances": [[1]]}, 422, "instances.x: is float32[1, 1]"),
        ("times", {"instances": [{"x": 1}, 2]}, 422, "instances[1]: must have the keys ['x']"),
        ("times", {"inputs": [1], "signature_name": "regress"}, 422, "not one of serving_default"),
        ("records", {"instances": [""]}, 422, "send inputs instead"),
    ],
)
def test_refusals(serving, model, asked, status, says):
    reply = predict(serving, model, asked)
    assert reply.status_code == status and says in reply.json()["error"]


def test_a_reply_without_shapes_is_never_written_flat(tmp_path):
    with Server(models=write_models(tmp_path), max_json_containers=100) as server:
        reply = predict(server, "edges", {"inputs": [[1, 2, 4, 8]] * 40})
    assert reply.status_code == 413 and "OPSERVE_MAX_JSON_CONTAINERS" in reply.text


def test_status_and_metadata(serving):
    def states(path):
        return serving.http.get(f"/v1/models/{path}").json()["model_version_status"]

    available = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert states("times") == [{"version": version, **available} for version in ("10", "2")]
    assert states("times/versions/2") == [{"version": "2", **available}]
    found = serving.http.get("/v1/models/edges/versions/1/metadata").json()
    assert found["model_spec"] == {"name": "edges", "signature_name": "", "version": "1"}
    signature = found["metadata"]["signature_def"]["signature_def"]["serving_default"]
    shape = {"dim": [{"size": "-1", "name": ""}, {"size": "4", "name": ""}], "unknown_rank": False}
    assert signature["inputs"] == {
        "signal": {"dtype": "DT_UINT8", "tensor_shape": shape, "name": "signal"}
    }
    assert signature["outputs"]["late"]["dtype"] == "DT_FLOAT"
