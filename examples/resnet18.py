"""Classifies an image with real ResNet-18 weights, in one request and with no framework.

pip install huggingface-hub safetensors pillow
python examples/resnet18.py photo.jpg [URL]
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import opserve

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def load_weights():
    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def fold(weights, conv, norm):
    """A convolution and the BatchNorm after it, as one filter and bias."""
    scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
    bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
    return weights[f"{conv}.weight"] * scale[:, None, None, None], bias


def network(weights):
    """The steps from `image` to `logits`. Their weights cross the network only once."""
    steps = []

    def step(name, op, source, **fields):
        steps.append({"name": name, "op": op, "input": {"from": source}, **fields})
        return name

    def conv(name, source, filter, bias, **fields):
        tensors = {"filter": opserve.Cached(filter), "bias": opserve.Cached(bias)}
        options = {"filter_format": "OIHW", "paddings": filter.shape[-1] // 2, "algorithm": "fast"}
        return step(name, "conv", source, **tensors, **options, **fields)

    x = step("normal", "affine", "image", scale=1 / (255 * STD), shift=-MEAN / STD)
    x = conv("stem", x, *fold(weights, "conv1", "bn1"), strides=2, activation="relu")
    x = step("pooled", "pool", x, mode="max", window=3, strides=2, paddings=1)
    for stage in (1, 2, 3, 4):
        for block in (0, 1):
            at, name = f"layer{stage}.{block}", f"block-{stage}-{block}"
            stride = 2 if stage > 1 and block == 0 else 1
            first, second = (fold(weights, f"{at}.conv{n}", f"{at}.bn{n}") for n in (1, 2))
            y = conv(f"{name}-first", x, *first, strides=stride, activation="relu")
            if stride == 2:
                shortcut = fold(weights, f"{at}.downsample.0", f"{at}.downsample.1")
                x = conv(f"{name}-shortcut", x, *shortcut, strides=2)
            x = conv(name, y, *second, residual={"from": x}, activation="relu")
    x = step("features", "pool", x, mode="avg")
    x = conv("dense", x, weights["fc.weight"][:, :, None, None], weights["fc.bias"])
    step("logits", "reshape", x, shape=[-1, 1000])
    return steps


def classify(client, steps, pixels):
    """Logits for uint8 RGB `pixels` of shape [batch, 224, 224, 3]."""
    image = {"name": "image", "op": "cast", "input": pixels, "dtype": "float32"}
    return client.pipeline([image, *steps], outputs=["logits"])["logits"]


def read_image(path):
    upright = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    return np.asarray(ImageOps.fit(upright, (224, 224), bleed=0.025))[None]


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with opserve.Client(*sys.argv[2:]) as client:
        (logits,) = classify(client, network(load_weights()), read_image(sys.argv[1]))
    odds = np.exp(logits - logits.max())
    for label in logits.argsort()[:-6:-1]:
        print(f"ImageNet class {label:3}  {odds[label] / odds.sum():6.1%}")
