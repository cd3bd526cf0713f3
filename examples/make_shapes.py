"""Writes models/shapes.onnx, which tells a disc from a square and a diamond by their edges.

It also draws disc.jpg. Nothing is trained: the weights are worked out below.

python examples/make_shapes.py [FOLDER]
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from PIL import Image, ImageDraw

GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
shapes (float[batch, 3, 48, 48] image) => (float[batch, 3] scores) {
    slopes = Conv(image, filters)
    edges = Relu(slopes)
    pooled = GlobalAveragePool(edges)
    strengths = Flatten(pooled)
    mean = ReduceMean<axes = [1]>(strengths)
    divisor = Add(mean, tiny)
    shares = Div(strengths, divisor)
    logits = Gemm(shares, votes, bias)
    scores = Softmax(logits)
}
"""

# Sobel's filter, turned to eight directions, on the sum of the colours.
angles = np.arange(8)[:, None, None, None] * np.pi / 4
sobel = np.outer([1, 2, 1], [-1, 0, 1])
filters = (np.cos(angles) * sobel + np.sin(angles) * sobel.T).round(6).repeat(3, axis=1)
# A square's edges lie in the even directions, a diamond's in the odd ones, and a disc's in all.
votes = np.outer([1, -1] * 4, [0, -10, 10])
weights = dict(filters=filters, tiny=1e-6, votes=votes, bias=[0, -6, -6])

model = onnx.parser.parse_model(GRAPH)
for name, values in weights.items():
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(values, "f4"), name))
onnx.checker.check_model(model, full_check=True)

folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
(folder / "models").mkdir(parents=True, exist_ok=True)
onnx.save(model, folder / "models/shapes.onnx")

picture = Image.new("RGB", (160, 120), "ivory")
ImageDraw.Draw(picture).ellipse((40, 20, 120, 100), "teal")
picture.save(folder / "disc.jpg")
