"""Keras networks through TensorFlow's converter, made once and cached beside the ONNX ones."""

import contextlib
import io
import warnings
from pathlib import Path

import numpy as np

from benchmarks import zoo


def _application(name: str, size: int, **options):
    def build(keras):
        make = getattr(keras.applications, name)
        return make(input_shape=(size, size, 3), weights=None, **options)

    return build


def _segmenter(keras):
    """With the ops that classifiers lack: transposed layers, resizes, PReLU and gates."""
    layers = keras.layers
    image = keras.Input((48, 64, 3))
    fine = layers.PReLU(shared_axes=[1, 2])(layers.Conv2D(16, 3, padding="same")(image))
    middle = layers.SeparableConv2D(24, 3, padding="same", activation="relu")(
        layers.MaxPool2D()(fine)
    )
    coarse = layers.Conv2D(32, 3, padding="same", activation="tanh")(layers.AvgPool2D(2)(middle))
    up = layers.Conv2DTranspose(24, 3, 2, "same", activation="relu")(coarse)
    gate = layers.Conv2D(24, 1, activation="sigmoid")(layers.UpSampling2D()(coarse))
    up = layers.UpSampling2D(interpolation="bilinear")((up - middle) * gate)
    joined = layers.Cropping2D(2)(layers.Concatenate()([fine, up]))
    classes = layers.Conv2D(5, 1, activation="softmax")(joined)
    return keras.Model(image, layers.Reshape((5, -1))(layers.Permute((3, 1, 2))(classes)))


NETWORKS = {
    "mobilenet_v2": _application("MobileNetV2", 224),
    "mobilenet_v3_small": _application("MobileNetV3Small", 96, include_preprocessing=False),
    "segmenter": _segmenter,
}


def _pictures(network, count: int) -> np.ndarray:
    _, height, width, channels = network.input_shape
    return zoo.picture((count, channels, height, width), seed=1).transpose(0, 2, 3, 1)


def _calibrated(name: str):
    """Seeded weights, with the statistics of some pictures, so that no activation vanishes."""
    import keras

    keras.utils.set_random_seed(0)
    network, rng = NETWORKS[name](keras), np.random.default_rng(0)
    for weights in network.weights:
        if weights.name in ("bias", "beta", "alpha"):
            weights.assign(rng.normal(0, 0.2, weights.shape))
    for layer in network.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    network(_pictures(network, 8), training=True)
    return network


def _converted(network, form: str) -> bytes:
    import tensorflow as tf

    converter = tf.lite.TFLiteConverter.from_keras_model(network)
    if form != "float32":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if form == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if "int" in form:
        converter.representative_dataset = lambda: ([x[None]] for x in _pictures(network, 8))
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.as_dtype(form)
    return converter.convert()


def model_path(name: str, form: str) -> Path:
    """`form` is `float32`, `float16`, `int8`, or `uint8`, which has int8 inside."""
    if not (path := zoo.CACHE / f"{name}_{form}.tflite").exists():
        quiet = contextlib.redirect_stdout(io.StringIO())
        with zoo.staged(path) as draft, warnings.catch_warnings(action="ignore"), quiet:
            draft.write_bytes(_converted(_calibrated(name), form))
    return path
