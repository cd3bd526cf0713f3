"""From serialized Examples that hold raw images to their edges, in one request.

python examples/edges.py [URL]
"""

import sys

import numpy as np

import opserve

SOBEL = np.float32([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])[:, :, None, None]
image = np.uint8([[0, 0, 255, 255], [0, 0, 255, 255], [0, 0, 255, 255], [0, 0, 0, 0]])
spec = {"image": opserve.FixedLenFeature([4, 4, 1], np.uint8, decode="raw")}

with opserve.Client(*sys.argv[1:]) as client:
    records = client.encode_examples([{"features": {"image": image.tobytes()}}])
    steps = [
        dict(name="parsed", op="parse_examples", records=records, features=spec),
        dict(name="floats", op="cast", input={"from": "parsed/features/image"}, dtype="float32"),
        dict(name="unit", op="affine", input={"from": "floats"}, scale=1 / 255),
        dict(name="across", op="conv", input={"from": "unit"}, filter=SOBEL),
        dict(name="down", op="conv", input={"from": "unit"}, filter=SOBEL.swapaxes(0, 1)),
        dict(name="both", op="concat", inputs=[{"from": "across"}, {"from": "down"}], axis=-1),
        dict(name="edges", op="round", input={"from": "both"}),
    ]
    print(client.pipeline(steps, outputs=["edges"])["edges"].tolist())
