"""ResNet-18 against PyTorch and ONNX Runtime: python -m benchmarks.resnet."""

import tempfile

import numpy as np
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper

import opserve
import opserve_kernels as kernels
from benchmarks.conv import onnx_call
from benchmarks.timing import print_table, race
from examples import resnet18
from tests.servers import Server


def residual_stages(x, conv, add, relu):
    """The architecture, written once for both peers."""
    for stage in (1, 2, 3, 4):
        for block in (0, 1):
            at, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            y = relu(conv(x, f"{at}.conv1", f"{at}.bn1", stride))
            if stride == 2:
                x = conv(x, f"{at}.downsample.0", f"{at}.downsample.1", 2)
            x = relu(add(conv(y, f"{at}.conv2", f"{at}.bn2", 1), x))
    return x


def normalized(pixels):
    mean, std = np.float32(resnet18.MEAN), np.float32(resnet18.STD)
    return ((pixels.astype(np.float32) / 255 - mean) / std).transpose(0, 3, 1, 2)


def pytorch_resnet(weights, folded, memory=torch.contiguous_format):
    """Pixels to logits. Unless `folded`, BatchNorm runs as PyTorch's own op."""
    tensors, layers = {name: torch.tensor(value) for name, value in weights.items()}, {}

    def conv(x, name, norm, stride):
        pad = weights[f"{name}.weight"].shape[-1] // 2
        if not folded:
            parts = (
                tensors[f"{norm}.{p}"] for p in ("running_mean", "running_var", "weight", "bias")
            )
            return F.batch_norm(F.conv2d(x, tensors[f"{name}.weight"], None, stride, pad), *parts)
        if name not in layers:
            w, b = map(torch.tensor, resnet18.fold(weights, name, norm))
            layers[name] = w.contiguous(memory_format=memory), b
        return F.conv2d(x, *layers[name], stride, pad)

    @torch.inference_mode()
    def forward(pixels):
        x = torch.from_numpy(normalized(pixels)).contiguous(memory_format=memory)
        x = F.max_pool2d(conv(x, "conv1", "bn1", 2).relu_(), 3, 2, 1)
        x = residual_stages(x, conv, torch.Tensor.add_, torch.relu_)
        return F.linear(x.mean((2, 3)), tensors["fc.weight"], tensors["fc.bias"]).numpy()

    return forward


def onnx_resnet(weights, pixels):
    nodes, constants = [], []

    def node(op, *inputs, output=None, **attributes):
        names = [each if isinstance(each, str) else constant(each) for each in inputs]
        nodes.append(helper.make_node(op, names, [output or f"n{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def constant(array):
        constants.append(numpy_helper.from_array(array, f"c{len(constants)}"))
        return constants[-1].name

    def conv(x, name, norm, stride):
        w, b = resnet18.fold(weights, name, norm)
        return node("Conv", x, w, b, strides=[stride] * 2, pads=[w.shape[-1] // 2] * 4)

    x = node("Relu", conv("x", "conv1", "bn1", 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = residual_stages(x, conv, lambda a, b: node("Add", a, b), lambda a: node("Relu", a))
    x = node("Flatten", node("GlobalAveragePool", x))
    node("Gemm", x, weights["fc.weight"], weights["fc.bias"], transB=1, output="y")
    return onnx_call(nodes, constants, np.ascontiguousarray(normalized(pixels)), threads=1)


def saved_model(steps):
    inputs = {"pixels": {"dtype": "uint8", "shape": [None, 224, 224, 3]}}
    image = {"name": "image", "op": "cast", "input": {"from": "pixels"}, "dtype": "float32"}
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/resnet18.json"
        kernels.save_pipeline(path, inputs, [image, *steps], {"logits": "logits"})
        return kernels.load_model(path)


def main():
    torch.set_num_threads(1)
    weights = resnet18.load_weights()
    pixels = np.random.default_rng(0).integers(256, size=(1, 224, 224, 3), dtype=np.uint8)
    steps = resnet18.network(weights)
    model = saved_model(steps)
    first, last = (
        pytorch_resnet(weights, True, m) for m in (torch.contiguous_format, torch.channels_last)
    )
    with Server(threads=1) as server, opserve.Client(server.url) as client:
        calls = {
            "opserve, at the client": lambda: resnet18.classify(client, steps, pixels),
            "opserve, in process": lambda: model.run(pixels, threads=1)["logits"],
            "PyTorch, channels first": lambda: first(pixels),
            "PyTorch, channels last": lambda: last(pixels),
            "ONNX Runtime": onnx_resnet(weights, pixels),
        }
        for call in calls.values():
            np.testing.assert_allclose(call(), first(pixels), atol=1e-3)
        times = race(calls, seconds=0.4)
        ours = times["opserve, at the client"]
        print_table(
            ["ResNet-18", "ms", "our speed-up"], ((n, 1000 * t, t / ours) for n, t in times.items())
        )
    print(f"\n{model.profile(pixels, threads=1)}")


if __name__ == "__main__":
    main()
