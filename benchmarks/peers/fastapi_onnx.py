"""ONNX Runtime behind plain FastAPI, for benchmarks/models.py. Arguments name models of the zoo.

Bodies are bare float32 of one known shape, and nothing is checked or counted, which favours it.
"""

import os
import sys

import anyio
import numpy as np
import uvicorn
from fastapi import FastAPI, Request, Response

from benchmarks import zoo
from benchmarks.peers.runtimes import onnx_runtime

app, one_thread = FastAPI(), anyio.CapacityLimiter(1)
models = {name: onnx_runtime(zoo.model_path(name), zoo.MODELS[name].shape) for name in sys.argv[1:]}


@app.get("/readyz")
async def ready():
    return {}


@app.post("/{name}")
async def run(name: str, request: Request):
    x = np.frombuffer(await request.body(), np.float32).reshape(zoo.MODELS[name].shape)
    (y,) = await anyio.to_thread.run_sync(models[name], x, limiter=one_thread)
    return Response(y.tobytes())


uvicorn.run(app, host="127.0.0.1", port=int(os.environ["OPSERVE_PORT"]), log_level="warning")
