"""Sends serialized tf.Examples to `:predict`, as a client of TensorFlow Serving does.

opserve serve --models examples/models
python examples/predict.py examples/disc.jpg [URL]
"""

import base64
import sys
from pathlib import Path

import httpx

import opserve

if len(sys.argv) < 2:
    sys.exit(__doc__)
url = sys.argv[2] if sys.argv[2:] else "http://localhost:8000"
example = {"features": {"image": Path(sys.argv[1]).read_bytes()}}
with opserve.Client(url) as client:
    records = client.encode_examples([example])  # or a tf.train.Example's SerializeToString()

instances = [{"b64": base64.b64encode(record).decode()} for record in records]
reply = httpx.post(f"{url}/v1/models/classify_records:predict", json={"instances": instances})
if reply.is_error:
    sys.exit(reply.json()["error"])
for prediction in reply.json()["predictions"]:
    print(f"{prediction['labels'][0]} {prediction['scores'][0]:.0%}")
