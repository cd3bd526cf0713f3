"""A Keras network, and its port to PyTorch with any one mistake in it."""

import contextlib
import io
import warnings

import keras
import numpy as np
import tensorflow as tf
import torch
from torch import nn
from torch.nn import functional as F

SIZE = 36


def original():
    keras.utils.set_random_seed(0)
    layers, rng = keras.layers, np.random.default_rng(0)
    image = keras.Input((SIZE, SIZE, 3), batch_size=1)
    x = layers.Conv2D(8, 3, 2, "same", name="stem")(image)
    x = layers.ReLU()(layers.BatchNormalization(name="norm")(x))
    skip = layers.MaxPool2D(3, 2, "same")(x)
    x = layers.Conv2D(8, 3, padding="same", activation="relu6", name="first")(skip)
    x = layers.Conv2D(8, 3, padding="same", activation="silu", name="second")(x)
    x = layers.ReLU()(layers.Conv2D(8, 3, padding="same", name="third")(x) + skip)
    x = layers.AvgPool2D(3, 1, "same")(x)
    x = layers.AvgPool2D(2)(x)
    x = layers.UpSampling2D(interpolation="bilinear")(x)
    x = layers.Conv2DTranspose(6, 3, 2, "same", activation="tanh", name="up")(x)
    x = layers.Conv2D(5, 4, 4, activation="relu", name="last")(x)
    network = keras.Model(image, layers.Dense(10, "softmax", name="dense")(layers.Flatten()(x)))
    for weights in network.weights:
        if weights.name in ("bias", "beta", "moving_mean"):
            weights.assign(rng.normal(0, 0.2, weights.shape))
        if weights.name in ("gamma", "moving_variance"):
            weights.assign(rng.uniform(0.5, 1.5, weights.shape))
    return network


def to_tflite(network, path, form="float32"):
    converter = tf.lite.TFLiteConverter.from_keras_model(network)
    converter.optimizations = [tf.lite.Optimize.DEFAULT] * (form != "float32")
    if form == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if form == "int8":
        samples = np.random.default_rng(0).uniform(-2, 2, (32, *network.input_shape))
        converter.representative_dataset = lambda: ([x.astype("f4")] for x in samples)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        path.write_bytes(converter.convert())
    return path


class Port(nn.Module):
    def __init__(self, network, mistake=None):
        super().__init__()
        self.made = lambda name: mistake == name
        self.stem, self.last = (
            nn.Conv2d(3, 8, 3, 2, int(self.made("conv pads"))),
            nn.Conv2d(6, 5, 4, 4),
        )
        self.first, self.second, self.third = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(3))
        self.up, self.dense = nn.ConvTranspose2d(8, 6, 3, 2), nn.Linear(80, 10)
        self.norm = nn.BatchNorm2d(8, 1e-5 if self.made("epsilon") else 1e-3)
        for name, layer in self.named_children():
            given = [torch.tensor(each) for each in network.get_layer(name).get_weights()]
            if name != "norm":
                given[0] = given[0].T if name == "dense" else given[0].permute(3, 2, 0, 1)
            for target, source in zip(layer.state_dict().values(), given, strict=False):
                target.copy_(source)
        edits = {
            "flipped": (self.second, lambda w: w.flip(2, 3)),
            "sides swapped": (self.second, lambda w: w.transpose(2, 3)),
            "channels swapped": (self.second, lambda w: w.transpose(0, 1)),
            "reshaped": (self.second, lambda w: w.permute(2, 3, 1, 0).reshape(w.shape)),
            "other weights": (self.second, lambda w: w.roll(1, 0)),
            "bgr weights": (self.stem, lambda w: w.flip(1)),
            "right, by other means": (self.dense, lambda w: w.reshape(10, 16, 5).mT.flatten(1)),
        }
        if mistake in edits:
            layer, edit = edits[mistake]
            layer.weight.data = edit(layer.weight.data).contiguous()
        if self.made("no bias"):
            self.second.bias = None
        self.eval()

    def forward(self, x):
        made, other_means = self.made, self.made("right, by other means")
        x = x[:, [2, 1, 0]] if made("bgr") else x / 255 if made("scaled input") else x
        x = self.stem(
            x
            if made("conv pads")
            else F.pad(x, [0, 1, 0, 1], "reflect" if made("reflects") else "constant")
        )
        x = F.relu(x if made("no norm") else self.norm(x))
        if made("pool pads"):
            skip = F.max_pool2d(x, 3, 2, 1)
        else:
            skip = (
                F.max_pool2d(x, 3, 2, ceil_mode=True)
                if other_means
                else F.max_pool2d(F.pad(x, [0, 1, 0, 1]), 3, 2)
            )
        x = (F.relu if made("relu for relu6") else F.relu6)(self.first(skip))
        x = self.first(x) if made("extra layer") else x
        if not made("missing layer"):
            x = (F.gelu if made("gelu for silu") else F.silu)(self.second(x))
        x = self.third(x) if made("no residual") else self.third(x) + skip
        x = x if made("no relu") else F.relu(x)
        x = F.avg_pool2d(x, 3, 1, 1, count_include_pad=made("counts padding"))
        x = (
            F.max_pool2d(x, 2)
            if made("max for mean")
            else F.avg_pool2d(x, 2, ceil_mode=made("ceil_mode"))
        )
        x = F.interpolate(x, (8, 8), mode="bilinear", align_corners=made("corners"))
        x = self.up(x)[..., 1:, 1:] if made("shifted crop") else self.up(x)[..., :-1, :-1]
        x = F.relu(self.last(2 * torch.sigmoid(2 * x) - 1 if other_means else torch.tanh(x)))
        x = self.dense((x if made("flatten") or other_means else x.permute(0, 2, 3, 1)).flatten(1))
        return x if made("no softmax") else x.softmax(1)


def to_onnx(module, path, shape=(1, 3, SIZE, SIZE), **options):
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.zeros(shape),), path, **{"dynamo": False} | options)
    return path
