"""Writes original.tflite from Keras, and port.onnx and mended.onnx from PyTorch. It needs both."""

import keras
import tensorflow as tf
import torch
from torch import nn

keras.utils.set_random_seed(0)
layers = keras.layers
original = keras.Sequential(name="net", layers=[
    keras.Input((32, 32, 3), batch_size=1),
    layers.Conv2D(8, 3, padding="same", activation="relu", name="conv"),
    layers.MaxPool2D(3, 2, "same", name="pool"),
    layers.GlobalAvgPool2D(name="mean"),
    layers.Dense(4, name="dense"),
])  # fmt: skip
with open("original.tflite", "wb") as file:  # noqa: PTH123
    file.write(tf.lite.TFLiteConverter.from_keras_model(original).convert())

conv, dense = nn.Conv2d(3, 8, 3, padding=1), nn.Linear(8, 4)
filter, bias, matrix, offsets = map(torch.tensor, original.get_weights())
conv.load_state_dict({"weight": filter.permute(3, 2, 0, 1), "bias": bias})
dense.load_state_dict({"weight": matrix.T, "bias": offsets})


def export(pool, name):
    port = nn.Sequential(conv, nn.ReLU(), pool, nn.AdaptiveAvgPool2d(1), nn.Flatten(), dense)
    torch.onnx.export(port.eval(), (torch.zeros(1, 3, 32, 32),), name, dynamo=False)


export(nn.MaxPool2d(3, 2, padding=1), "port.onnx")
export(nn.Sequential(nn.ConstantPad2d((0, 1, 0, 1), -torch.inf), nn.MaxPool2d(3, 2)), "mended.onnx")
