"""Prints the seconds that 16 MiB take through Triton's Python back end, for benchmarks/wire.py."""

import sys

import numpy as np
import tritonclient.http as http
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

sys.path.insert(0, ".")
from benchmarks.timing import race

x = np.random.default_rng(0).standard_normal(4 << 20, np.float32)
config = TritonConfig(
    http_address="127.0.0.1", http_port=int(sys.argv[1]), allow_grpc=False, allow_metrics=False
)
with Triton(config=config) as triton:
    triton.bind(
        "round",
        lambda requests: [{"output": np.rint(request["input"])} for request in requests],
        inputs=[Tensor(name="input", dtype=np.float32, shape=(-1,))],
        outputs=[Tensor(name="output", dtype=np.float32, shape=(-1,))],
        config=ModelConfig(batching=False),
    )
    triton.run()
    client = http.InferenceServerClient(f"127.0.0.1:{sys.argv[1]}")

    def call():
        tensor = http.InferInput("input", x.shape, "FP32").set_data_from_numpy(x)
        return client.infer("round", [tensor]).as_numpy("output")

    np.testing.assert_array_equal(call(), np.rint(x))
    seconds = race({"triton": call}, seconds=0.3)["triton"]
print(seconds)
