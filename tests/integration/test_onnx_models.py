"""Whole models, as their exporters write them, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
import tensorflow as tf
import tf2onnx
import torch
import torch.nn.functional as F
from torch import nn

import opserve_kernels as kernels
from benchmarks import zoo
from benchmarks.peers.runtimes import onnx_runtime


def assert_agrees(path, inputs, algorithm="fast", tolerance=1e-3):
    model, reference = kernels.load_model(path, algorithm=algorithm), onnx_runtime(path)
    for x in inputs:
        for (name, ours), theirs in zip(model.run(x).items(), reference(x), strict=True):
            where, largest = f"{name}, given {x.shape}", float(np.abs(theirs).max())
            assert largest > 0.01, f"{where}: any output would pass"
            np.testing.assert_allclose(
                ours, theirs, rtol=0, atol=tolerance * largest, err_msg=where, strict=True
            )


def samples(name):
    return [zoo.sample(name, shape) for shape in zoo.MODELS[name].test_shapes]


@pytest.mark.parametrize("algorithm", ["fast", "direct"])
@pytest.mark.parametrize("name", zoo.MODELS)
def test_real_models(name, algorithm):
    assert_agrees(zoo.model_path(name), samples(name), algorithm)


@pytest.mark.parametrize("name", ["resnet18", "unet", "mobilenet_v3_large", "convnext_tiny"])
def test_real_models_from_dynamo(name):
    assert_agrees(zoo.model_path(name, dynamo=True), samples(name))


class Net(nn.Module):
    """A function of an input and some layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def block(inputs, outputs, kernel=3, stride=1, activation=nn.SiLU, groups=1):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


def detector():
    """As YOLO: split channels, a pyramid of pools, boxes decoded on a grid, and the best few."""

    def forward(x, stem, inner, down, merge, head):
        a, b = stem(x).chunk(2, 1)
        fine = torch.cat([a, b + inner(b)], 1)
        coarse = down(fine)
        coarse = merge(torch.cat([coarse, F.max_pool2d(coarse, 5, 1, 2)], 1))
        y = head(torch.cat([F.interpolate(coarse, scale_factor=2), fine], 1))
        batch, _, height, width = y.shape
        rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        grid = torch.stack([columns, rows]).reshape(1, 2, -1).float() + 0.5
        sides, scores = y.flatten(2).split([16, 5], 1)
        sides = (sides.reshape(batch, 4, 4, -1).softmax(2) * torch.arange(4.0)[:, None]).sum(2)
        boxes = torch.cat([grid - sides[:, :2], grid + sides[:, 2:]], 1)
        return boxes.transpose(1, 2), scores.sigmoid().amax(1).topk(5).values

    layers = block(3, 16, 3, 2), block(8, 8), block(16, 24, 3, 2), block(48, 16, 1)
    return Net(forward, *layers, nn.Conv2d(32, 21, 1))


def style_transfer():
    def layer(inputs, outputs, kernel, stride=1):
        pad, conv = nn.ReflectionPad2d(kernel // 2), nn.Conv2d(inputs, outputs, kernel, stride)
        return nn.Sequential(pad, conv, nn.InstanceNorm2d(outputs, affine=True), nn.ReLU())

    residual = Net(lambda x, inner: x + inner(x), layer(16, 16, 3))
    last = nn.Conv2d(16, 3, 3, padding=1, padding_mode="replicate")
    up = nn.Upsample(scale_factor=2)
    return nn.Sequential(layer(3, 8, 9), layer(8, 16, 3, 2), residual, up, last, nn.Tanh())


def super_resolution():
    def forward(x, body):
        return (body(x) + F.interpolate(x, scale_factor=3, mode="bilinear")).clamp(-1, 1)

    first = nn.Conv2d(3, 16, 5, padding=2), nn.GroupNorm(4, 16), nn.PReLU(16)
    return Net(forward, nn.Sequential(*first, nn.Conv2d(16, 27, 3, padding=1), nn.PixelShuffle(3)))


def segmenter():
    """As DeepLab: dilated and pooled branches, resized to sizes that the graph computes."""

    def forward(x, stem, dilated, pooled, head):
        y = stem(x)
        context = F.interpolate(pooled(y), y.shape[2:], mode="bilinear")
        y = head(torch.cat([dilated(y), context, F.avg_pool2d(y, 3, 1, 1)], 1))
        return F.interpolate(y, x.shape[2:], mode="bilinear", align_corners=True).softmax(1)

    stem = nn.Sequential(block(3, 12, 3, 2, nn.Hardswish), nn.MaxPool2d(3, 2, ceil_mode=True))
    dilated = nn.Conv2d(12, 12, 3, padding=4, dilation=4, groups=3)
    pooled = nn.Sequential(nn.AdaptiveAvgPool2d(1), block(12, 8, 1, activation=nn.GELU))
    return Net(forward, stem, dilated, pooled, nn.Conv2d(32, 5, 1))


def vocoder():
    """As HiFi-GAN: transposed and dilated convolutions in one dimension."""
    layers = [nn.Conv1d(20, 32, 7, padding=3)]
    for width, stride in (16, 8), (8, 2):
        up = nn.ConvTranspose1d(2 * width, width, 2 * stride, stride, stride // 2)
        branches = (nn.Conv1d(width, width, k, padding=k // 2 * 3, dilation=3) for k in (3, 11))
        both = Net(lambda x, a, b: x + (a(F.leaky_relu(x)) + b(x)) / 2, *branches)
        layers += [nn.LeakyReLU(0.1), up, both]
    return nn.Sequential(*layers, nn.Conv1d(8, 1, 7, padding=3), nn.Tanh())


def volumes():
    return nn.Sequential(
        nn.Conv3d(2, 8, 3, padding=1), nn.BatchNorm3d(8), nn.ReLU(), nn.MaxPool3d((1, 2, 2)),
        nn.Conv3d(8, 12, 3, 2, 1), nn.InstanceNorm3d(12, affine=True), nn.LeakyReLU(),
        nn.ConvTranspose3d(12, 6, 3, 2, 1, output_padding=1), nn.AvgPool3d(2),
        nn.Upsample(scale_factor=2, mode="trilinear"), nn.Conv3d(6, 3, 1),
    )  # fmt: skip


IMAGES = (1, 3, 32, 48), (3, 3, 52, 28)
SMALL = {
    detector: IMAGES,
    style_transfer: IMAGES,
    super_resolution: IMAGES,
    segmenter: IMAGES,
    vocoder: ((1, 20, 17), (2, 20, 40)),
    volumes: ((1, 2, 8, 16, 16), (2, 2, 5, 12, 22)),
}
EXPORTERS = {
    "opset 11": {"opset_version": 11},
    "opset 13": {"opset_version": 13, "do_constant_folding": False},
    "opset 17": {"opset_version": 17},
    "dynamo": {"dynamo": True, "external_data": True},
}


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("make", SMALL)
def test_small_architectures(tmp_path, make, exporter):
    shapes, path = SMALL[make], tmp_path / "model.onnx"
    zoo.export(zoo.calibrated(make(), shapes[0]), shapes[0], path, **EXPORTERS[exporter])
    assert_agrees(path, map(zoo.picture, shapes))


@pytest.mark.parametrize("name", ["shufflenet_v2_x0_5", "squeezenet1_1", "regnet_y_400mf"])
def test_other_classifiers(tmp_path, name):
    shapes, path = [(1, 3, 96, 96), (2, 3, 65, 83)], tmp_path / "model.onnx"
    module = zoo.torchvision_models().get_model(name, num_classes=10)
    zoo.export(zoo.calibrated(module, shapes[0]), shapes[0], path)
    assert_agrees(path, map(zoo.picture, shapes))


def test_the_newest_opset(tmp_path):
    path = tmp_path / "model.onnx"
    zoo.export(zoo.calibrated(segmenter(), IMAGES[0]), IMAGES[0], path, dynamo=True)
    older = onnx.load(path)
    newest = onnx.version_converter.convert_version(older, onnx.defs.onnx_opset_version())
    onnx.save(newest, tmp_path / "newest.onnx")
    x = zoo.picture(IMAGES[1])
    (ours,) = kernels.load_model(tmp_path / "newest.onnx").run(x).values()
    np.testing.assert_allclose(ours, onnx_runtime(path)(x)[0], atol=1e-4, strict=True)


def test_a_model_in_float16(tmp_path):
    """Runtimes differ in where they round to float16, whose own step is 1e-3."""
    path = tmp_path / "model.onnx"
    zoo.export(zoo.calibrated(zoo.unet((8, 16)), IMAGES[0]).half(), IMAGES[0], path)
    assert_agrees(path, (zoo.picture(shape).astype("f2") for shape in IMAGES), tolerance=5e-3)


def test_a_keras_model(tmp_path):
    """Channels last, so transposes stand around its layers, and uneven padding."""
    tf.keras.utils.set_random_seed(0)
    layers, path = tf.keras.layers, str(tmp_path / "model.onnx")
    image = tf.keras.Input((None, None, 3))
    fine = layers.Conv2D(8, 3, 2, "same", activation="swish")(layers.Rescaling(2, 0.1)(image))
    coarse = layers.SeparableConv2D(16, 3, padding="same", depth_multiplier=2)(fine)
    coarse = layers.MaxPool2D(3, 2, "same")(layers.ReLU(6)(coarse))
    branches = [
        layers.Conv2DTranspose(8, 3, 2, "same")(coarse),
        layers.UpSampling2D(interpolation="bilinear")(coarse),
        layers.AveragePooling2D(3, 1, "same")(fine),
    ]
    joined = layers.LayerNormalization()(layers.Concatenate()(branches))
    model = tf.keras.Model(image, layers.Conv2D(4, 3, dilation_rate=2)(joined))
    signature = [tf.TensorSpec(image.shape, name="image")]
    tf2onnx.convert.from_function(tf.function(model), signature, opset=15, output_path=path)
    assert_agrees(path, map(zoo.picture, [(1, 32, 48, 3), (3, 52, 28, 3)]))
