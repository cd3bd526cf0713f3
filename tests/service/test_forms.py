"""Forms and .npy files, in and out."""

import gzip
import io
import json
import subprocess

import httpx
import numpy as np
import pytest

import opserve_kernels as kernels
from opserve_schema.errors import OpserveError
from opserve_schema.ops.table import OPS
from opserve_schema.tensors.npy import read_npy
from tests.references import assert_same
from tests.servers import Server
from tests.service.folders import picture

NPY = {"Accept": "application/x-npy"}
X = np.arange(24, dtype=np.float32).reshape(2, 4, 3)


def npy(array, version=None):
    np.lib.format.write_array(file := io.BytesIO(), array, version)
    return file.getvalue()


def lying(**header):
    fields = {"descr": "<f4", "fortran_order": False, "shape": (2,)} | header
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), fields)
    return file.getvalue() + bytes(8)


def parts(*named):
    """Arrays as .npy files, bytes as other files, and strings as text."""
    forms = {
        np.ndarray: lambda v: ("x.npy", npy(v)),
        bytes: lambda v: ("x", v),
        str: lambda v: (None, v),
    }
    return [(name, forms[type(value)](value)) for name, value in named]


def tensor_from(server, path, *named):
    reply = server.http.post(path, files=parts(*named), headers=NPY)
    assert reply.headers["Content-Type"] == NPY["Accept"], reply.text
    return np.load(io.BytesIO(reply.content))


def test_curl(serving, tmp_path):
    def curl(path, *arguments):
        command = ["curl", "-sS", serving.url + path, *arguments]
        return json.loads(subprocess.check_output(command, cwd=tmp_path))

    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "w.npy", w := np.ones((3, 3, 1), np.float32))
    for colour in ("red", "blue"):
        (tmp_path / colour).write_bytes(picture(colour, (1, 1)))
    reply = curl("/v1/conv", "-Finput=@x.npy", "-Ffilter=@w.npy", "-Fpadding=SAME", "-Fstrides=2")
    assert reply["output"]["data"] == kernels.conv(X, w, padding="SAME", strides=2).tolist()
    assert curl("/v1/decode_image", "-Finput=@red")["output"]["data"] == [[[[255, 0, 0]]]]
    reply = curl("/v1/models/colour:run", "-Fimage=@red", "-Fimage=@blue")
    assert reply["outputs"]["mean/rgb"]["data"] == [[255, 0, 0], [0, 0, 255]]
    assert curl("/v1/models/colour:predict", "-Finstances=@red") == {"predictions": [[255, 0, 0]]}
    assert curl("/v2/models/round/infer", "-Fx=[2]")["outputs"][0]["data"] == [-2]
    reply = curl("/v1/models/echo%20%C3%A9:run", "-Ftext=@x.npy;filename=x", "-Foutputs=plain")
    assert "is float32[2, 4, 3], but must be bytes[]" in reply["error"]
    for kind in ("application/x-www-form-urlencoded", "multipart/form-data; boundary=input"):
        reply = curl("/v1/round", "-d", '{"input": -1.5}', "-H", f"Content-Type: {kind}")
        assert reply["output"]["data"] == -2


@pytest.mark.parametrize(
    "array",
    [X, X.T, X.astype(">f8"), X.T.astype(">i2"), X > 5, X[:0], np.array(3, ">f2"), np.ones(10**5)],
)
def test_any_layout_of_a_npy_file(serving, array):
    found = tensor_from(serving, "/v1/transpose", ("input", array))
    assert_same(found, array.T.astype(array.dtype.name))
    for version in [(2, 0), (3, 0)]:
        assert_same(read_npy(npy(array, version)), array.astype(array.dtype.name))


def test_lists_pipelines_and_a_models_parts(serving):
    assert_same(tensor_from(serving, "/v1/concat", ("inputs", X)), X)
    joined = tensor_from(serving, "/v1/concat", ("inputs", X), ("axis", "1"), ("inputs", -X))
    assert_same(joined, np.concatenate([X, -X], 1))
    steps = '[{"name": "7", "op": "round", "input": [2.5]}]'
    assert tensor_from(serving, "/v1/pipeline", ("steps", steps), ("outputs", "7")) == [2]
    named = ("a", X[0]), ("b", "[[0, 1, 2]]"), ("outputs", "difference")
    assert_same(tensor_from(serving, "/v1/models/pair:run", *named), X[0] - X[0, 0])
    assert tensor_from(serving, "/v1/models/times:run", ("inputs", X[0, 0]))[2] == 20
    reply = serving.http.post("/v1/models/echo é:run", files=parts(("text", b"a scalar")))
    assert reply.json()["outputs"]["plain"]["data"] == ["a scalar"]


@pytest.mark.parametrize(
    ("path", "named", "status", "says"),
    [
        ("round", [("input", np.array([{}], object))], 422, "input: is a .npy file of pickled"),
        ("round", [("input", np.array(["a"]))], 422, "must hold real numbers"),
        ("round", [("input", np.array([1j]))], 422, "must hold real numbers"),
        ("round", [("input", lying(shape=(10**6, 10**6)))], 422, "but 8 were given"),
        ("round", [("input", lying(shape=(1,)))], 422, "takes 4 bytes"),
        ("round", [("input", lying(shape=(-2, -1)))], 422, "at least 0"),
        ("round", [("input", lying(shape=(0, 10**9, 10**9))[:-8])], 413, "OPSERVE_MAX_"),
        ("round", [("input", lying(descr=()))], 400, "no valid .npy header"),
        ("round", [("input", lying()[:30])], 400, "no valid .npy header"),
        ("round", [("input", X), ("input", X)], 422, "input: is given twice"),
        ("round", [("input", "[1, 2")], 400, "input: is not valid JSON"),
        ("round", [("input", "[1e999]")], 422, "does not fit float64"),
        ("round", [("inpt", X)], 422, "did you mean 'input'"),
        ("split", [("input", X), ("num", "2")], 422, "one tensor, but the result has ['0', '1']"),
        ("reshape", [("input", b"a"), ("shape", "[1]")], 422, "only as a pickle"),
        ("models/times:run", [("inputs", X), ("x", X)], 422, "send either"),
    ],
)
def test_refusals(serving, path, named, status, says):
    reply = serving.http.post(f"/v1/{path}", files=parts(*named), headers=NPY)
    assert reply.status_code == status and says in reply.json()["error"]


def test_a_changed_byte_of_a_header_is_an_error_or_a_tensor(rng):
    refused = 0
    for _ in range(2000):
        file = bytearray(npy(X))
        file[rng.integers(70)] = rng.choice(list(b"\0\xff\n'\"(){}[],:-0912OVSU<>|L"))
        try:
            assert read_npy(bytes(file)).nbytes <= len(file)
        except OpserveError:
            refused += 1
    assert 1500 < refused < 2000


def test_framing_and_limits():
    request = httpx.Request("POST", "/", files=parts(("input", np.ones(1000))))
    body, kind = request.read(), {"Content-Type": request.headers["Content-Type"]}
    with Server(max_json_bytes=1000, max_body_bytes=20_000, max_tensors=5) as server:

        def post(**options):
            return server.http.post("/v1/round", **options).text

        assert '"shape":[1000]' in post(content=body, headers=kind)
        squeezed = kind | {"Content-Encoding": "gzip"}
        assert '"shape":[1000]' in post(content=gzip.compress(body), headers=squeezed)
        assert "cut short" in post(content=body[:-50], headers=kind)
        assert "is damaged" in post(content=body.replace(b"Content-D", b"\0"), headers=kind)
        assert "no boundary" in post(content=body, headers={"Content-Type": "multipart/form-data"})
        assert "MAX_BODY_BYTES" in post(files=parts(("input", np.ones(3000))))
        assert "MAX_JSON_BYTES" in post(files=parts(("input", "1" * 600), ("x", "1" * 600)))
        assert "MAX_JSON_BYTES" in post(content=" " * 2000, headers=kind)
        assert "MAX_TENSORS" in post(files=parts(*[("input", b"")] * 6))


def test_long_text_and_many_parts(serving):
    text = json.dumps([1.5] * 400_000)
    assert tensor_from(serving, "/v1/round", ("input", text)).sum() == 800_000
    assert tensor_from(serving, "/v1/concat", *[("inputs", "[1]")] * 1500).sum() == 1500


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_null_in_any_field_is_a_default_or_a_clear_error(server, op):
    for name in op.example:
        reply = server.http.post(op.path, json=op.example | {name: None})
        assert reply.status_code < 500, name
