"""What the product says of itself: in the OpenAPI document, in `help` and at a prompt."""

import inspect
import re

import numpy as np
import pytest

import opserve
import opserve_kernels as kernels
from opserve_schema import errors
from opserve_schema.ops.table import OPS, STEP_OPS
from tests.servers import ROOT

SAMPLE = ROOT / "app/opserve_app/static/sample.tfrecord"
ON_FILES = ["read_tfrecord", "inspect_tfrecord", "convert_tfrecord"]


def test_the_document_suits_generated_clients(server):
    document = server.http.get("/openapi.json").json()
    schemas = document["components"]["schemas"]
    for word in ("little-endian", "row-major", "NHWC", "409"):
        assert word in document["info"]["description"]
    responses = document["paths"]["/v1/conv"]["post"]["responses"]
    assert "409" in responses and list(responses["200"]["content"]) == ["application/json"]
    assert not any("default" in field for field in schemas["Conv"]["properties"].values())
    assert "Default: `1`" in schemas["Conv"]["properties"]["groups"]["description"]
    assert schemas["StepForm"]["discriminator"]["mapping"].keys() == {*STEP_OPS, "model"}


@pytest.mark.parametrize(
    "owner", [kernels, opserve.Client(), opserve.AsyncClient()], ids=["kernels", "client", "async"]
)
def test_help_describes_each_argument(owner):
    for name in [*OPS, *ON_FILES]:
        function = getattr(owner, name)
        described = re.findall(r"^    (\w+): \S", inspect.getdoc(function), re.M)
        assert described == list(inspect.signature(function).parameters), name


@pytest.mark.parametrize("package", [opserve, kernels])
def test_every_exception_can_be_imported(package):
    for name, kind in inspect.getmembers(errors, inspect.isclass):
        assert not issubclass(kind, Exception) or getattr(package, name) is kind


def test_reprs_are_short_and_hold_no_secret():
    report, x = kernels.inspect_tfrecord(SAMPLE), np.ones((1, 30, 30, 30), np.float32)
    model = kernels.load_model(ROOT / "examples/models/shapes.onnx")
    shown = {
        "records=120": report,
        "present=120": report.features["shape"],
        "int64[64, 2]": next(kernels.read_batches(SAMPLE, report.spec, batch_size=64)),
        "output_shape=": kernels.explain_conv(x.shape, (3, 3, 30, 8)),
        "float32[1, 30, 30, 5]": kernels.top_k(x, 5),
        "threads=1": model.profile(np.ones((1, 3, 48, 48), np.float32), threads=1),
        "-> scores": model,
        "[1, 30, 30, 30]": kernels.prepare_conv(x),
        "localhost:9": opserve.Client("http://me:secret@localhost:9", api_key="secret"),
    }
    for part, value in shown.items():
        text = repr(value)
        assert part in text and len(text) < 400 and not re.search("\n|secret| at 0x", text), text
