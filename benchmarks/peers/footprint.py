"""Prints what one runtime, alone in a process, takes to start a classifier.

For benchmarks/models.py. The arguments are the runtime's package and the model's file.
"""

import importlib
import json
import re
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.peers import runtimes


def mebibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def load(package, path, shape):
    if package == "onnxruntime":
        return runtimes.onnx_runtime(path)  # fixing the shape would take a second copy of the file
    if package == "openvino":
        return runtimes.openvino(path, shape)
    model = sys.modules[package].load_model(path)
    return lambda x: model.run(x, threads=1)


package, path = sys.argv[1:]
x = np.ones((1, 3, 224, 224), np.float32)
start = time.perf_counter()
importlib.import_module(package)
imported = time.perf_counter()
run = load(package, path, x.shape)
run(x)
answered = time.perf_counter()
for _ in range(3):
    run(x)
print(json.dumps([imported - start, answered - imported, mebibytes("VmRSS"), mebibytes("VmHWM")]))
