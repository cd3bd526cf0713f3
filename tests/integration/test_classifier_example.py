"""examples/make_classifier.py, from the hub to one curl."""

import json
import subprocess
import sys

import numpy as np
import torch
from matplotlib import cbook
from PIL import Image, ImageOps

from benchmarks.resnet import pytorch_resnet
from examples import resnet18
from tests.servers import ROOT, Server


def test_a_photo_gets_its_labels_and_pytorchs_scores(tmp_path):
    subprocess.run([sys.executable, ROOT / "examples/make_classifier.py"], cwd=tmp_path, check=True)
    photo = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    with Server(models=tmp_path / "models") as server:
        command = ["curl", "-sSF", f"image=@{photo}", f"{server.url}/v1/models/classify:run"]
        outputs = json.loads(subprocess.check_output(command))["outputs"]
    assert "military uniform" in outputs["labels"]["data"][0]
    pixels = np.array(ImageOps.fit(Image.open(photo), (224, 224), Image.Resampling.BILINEAR))[None]
    logits = torch.as_tensor(pytorch_resnet(resnet18.load_weights(), folded=False)(pixels))
    np.testing.assert_allclose(outputs["scores"]["data"], logits.softmax(1).topk(5)[0], atol=1e-3)
