"""conv_grad and conv_transpose against PyTorch: python -m benchmarks.gradients --help."""

import argparse
import csv
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch

import opserve_kernels as kernels
from benchmarks.conv import Layer
from benchmarks.timing import print_row, print_table, race
from opserve_kernels.codegen import threads as pool

WORK = ("input", "filter", "conv_transpose")


def ours(layer, grad):
    """With channels last. Weights change in training, so only conv_transpose has them cached."""
    common = {
        "strides": layer.stride,
        "dilations": layer.dilation,
        "groups": layer.groups,
        "paddings": layer.pad,
    }
    x, grad = (
        kernels.transpose(each, [0, *range(2, layer.rank + 2), 1]) for each in (layer.x, grad)
    )
    w = np.ascontiguousarray(np.moveaxis(layer.w, (0, 1), (-1, -2)))
    cached = kernels.Cached(w)
    return {
        "input": lambda: np.moveaxis(
            kernels.conv_grad(x, grad, w, needed="input", **common).input, -1, 1
        ),
        "filter": lambda: np.moveaxis(
            kernels.conv_grad(x, grad, w, needed=["filter", "bias"], **common).filter,
            (-1, -2),
            (0, 1),
        ),
        "conv_transpose": lambda: np.moveaxis(
            kernels.conv_transpose(grad, cached, output_size=x.shape[1:-1], **common), -1, 1
        ),
    }


def pytorch(layer, grad, channels_last):
    x, w, grad = map(torch.from_numpy, (layer.x, layer.w, grad))
    stride, pad, dilation = ([n] * layer.rank for n in (layer.stride, layer.pad, layer.dilation))
    if layer.rank == 1:  # PyTorch has no 1-D channels-last layout
        x, w, grad = x[:, :, None], w[:, :, None], grad[:, :, None]
        stride, pad, dilation = [1, *stride], [0, *pad], [1, *dilation]
    if channels_last:
        memory = torch.channels_last_3d if layer.rank == 3 else torch.channels_last
        x, w, grad = (each.contiguous(memory_format=memory) for each in (x, w, grad))
    axes = zip(x.shape[2:], w.shape[2:], stride, pad, dilation, strict=True)
    extra = [(size + 2 * p - d * (taps - 1) - 1) % s for size, taps, s, p, d in axes]

    def backward(*needed):
        settings = stride, pad, dilation, False, [0] * len(pad), layer.groups
        return torch.ops.aten.convolution_backward(grad, x, w, [len(w)], *settings, needed)

    return {
        "input": lambda: backward(True, False, False)[0],
        "filter": lambda: backward(False, True, True)[1],
        "conv_transpose": lambda: torch.convolution(
            grad, w, None, stride, pad, dilation, True, extra, layer.groups
        ),
    }


def measure(layer):
    """For each work, the seconds of PyTorch's faster layout, and ours."""
    grad = layer.ours()["direct"]().copy()
    mine, peers = ours(layer, grad), [pytorch(layer, grad, last) for last in (False, True)]
    for work in WORK:
        found, expected = mine[work](), peers[0][work]().numpy()
        assert np.abs(found - expected.reshape(found.shape)).max() < 1e-3 * np.abs(expected).max()
        times = race(
            {"ours": mine[work], "first": peers[0][work], "last": peers[1][work]}, rounds=3
        )
        yield min(times["first"], times["last"]), times["ours"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="rows whose name or family holds this")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    pool.set_size(options.threads)
    print_table(["layer", *(f"{work}: {column}" for work in WORK for column in ("ms", "speed-up"))])
    ratios = defaultdict(list)
    for row in csv.DictReader(Path(__file__).with_name("layers.csv").read_text().splitlines()):
        if options.only in row["name"] + row["family"]:
            times = list(measure(Layer(row)))
            print_row(
                row["name"], *(cell for theirs, own in times for cell in (1000 * own, theirs / own))
            )
            for work, (theirs, own) in zip(WORK, times, strict=True):
                ratios[f"{work}, {'dense' if row['family'] == 'dense' else 'others'}"].append(
                    theirs / own
                )
    summary = ((name, geometric_mean(each), min(each), max(each)) for name, each in ratios.items())
    print_table(["speed-up", "geometric mean", "least", "most"], summary)
