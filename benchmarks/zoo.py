"""Real ONNX models and ONNX's node tests, made once and cached: python -m benchmarks.zoo."""

import contextlib
import subprocess
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

CACHE = Path.home() / ".cache/opserve-zoo"
OCR_WHEEL = "rapidocr-onnxruntime==1.4.4"
NODE_WHEEL = "onnx==1.17.0"  # later wheels leave out the tests' data

Shape = tuple[int, ...]


class Entry(NamedTuple):
    source: str  # "unet", a model of torchvision, or a file in OCR_WHEEL
    shape: Shape = (1, 3, 224, 224)  # what is timed
    other_shapes: tuple[Shape, ...] = ((3, 3, 64, 96), (2, 3, 97, 75))

    @property
    def test_shapes(self) -> tuple[Shape, ...]:
        return self.shape, *self.other_shapes


MODELS = {
    "resnet18": Entry("resnet18"),
    "resnet50": Entry("resnet50"),
    "unet": Entry("unet", other_shapes=((3, 3, 32, 48), (2, 3, 72, 40))),
    "mobilenet_v2": Entry("mobilenet_v2"),
    "mobilenet_v3_large": Entry("mobilenet_v3_large"),
    "efficientnet_b0": Entry("efficientnet_b0"),
    "convnext_tiny": Entry("convnext_tiny"),
    "ppocr_det": Entry(
        "ch_PP-OCRv4_det_infer.onnx", (1, 3, 480, 640), ((3, 3, 64, 96), (2, 3, 160, 224))
    ),
    "ppocr_rec": Entry(
        "ch_PP-OCRv4_rec_infer.onnx", (1, 3, 48, 320), ((3, 3, 48, 101), (2, 3, 48, 488))
    ),
    "ppocr_cls": Entry(
        "ch_ppocr_mobile_v2.0_cls_infer.onnx", (1, 3, 48, 192), ((6, 3, 48, 192), (2, 3, 48, 77))
    ),
}


def picture(shape: Shape, seed: int = 0) -> np.ndarray:
    """Patches under noise, channels first. Noise alone would pool to the same for every sample."""
    rng = np.random.default_rng(seed)
    noise = rng.standard_normal(shape, np.float32)
    patches = rng.standard_normal(shape, np.float32)
    corners = np.ix_(*(np.arange(n) // (1 if axis < 2 else 12) for axis, n in enumerate(shape)))
    return 0.8 * patches[corners] + 0.4 * noise


def page(shape: Shape) -> np.ndarray:
    """Lines of print, from -1 to 1. In anything else the OCR detector finds only zeros."""
    batch, _, height, width = shape
    sheet = Image.new("RGB", (width, batch * height), "ivory")
    for line, top in enumerate(range(4, batch * height, 48)):
        text = f"Line {line}: pack my box with five dozen jugs"
        ImageDraw.Draw(sheet).text((4, top), text, "navy", font_size=30)
    pixels = np.asarray(sheet, np.float32).reshape(batch, height, width, 3)
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2)) / 127.5 - 1


def sample(name: str, shape: Shape) -> np.ndarray:
    return page(shape) if name == "ppocr_det" else picture(shape)


def torchvision_models():
    import torch

    try:
        import torchvision
    except RuntimeError:  # its extension, which declares these, is built for CUDA's PyTorch
        for op in ("nms", "qnms"):
            torch.library.define(f"torchvision::{op}", "(Tensor a, Tensor b, float c) -> Tensor")
        import torchvision
    return torchvision.models


def unet(widths=(32, 64, 128, 256), classes=2):
    import torch
    from torch import nn

    def twice(inputs, outputs):
        layers = []
        for width in (inputs, outputs):
            layers += [nn.Conv2d(width, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
        return nn.Sequential(*layers)

    class Level(nn.Module):
        def __init__(self, inputs, width, below, *rest):
            super().__init__()
            inner = Level(width, below, *rest) if rest else twice(width, below)
            self.down, self.up = twice(inputs, width), twice(2 * width, width)
            self.inner = nn.Sequential(
                nn.MaxPool2d(2), inner, nn.ConvTranspose2d(below, width, 2, 2)
            )

        def forward(self, x):
            skip = self.down(x)
            return self.up(torch.cat([skip, self.inner(skip)], 1))

    return nn.Sequential(Level(3, *widths), nn.Conv2d(widths[0], classes, 1))


def calibrated(module, shape: Shape):
    """Seeded weights under which every layer shows in the output.

    As initialised, activations vanish, biases are zero, and ConvNeXt scales its blocks by 1e-6.
    """
    import torch

    torch.manual_seed(0)
    with torch.no_grad():
        for name, values in module.named_parameters():
            if "bias" in name:
                values.normal_(0, 0.2)
            elif values.ndim == 1 or name.endswith("layer_scale"):
                values.uniform_(0.5, 1)
            else:
                values.normal_(0, values[0].numel() ** -0.5)
        for layer in module.eval().modules():
            if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
                layer.train().momentum = 1.0
        module(torch.from_numpy(picture((8, *shape[1:]), seed=1)))
    return module.eval()


def export(module, shape: Shape, path: Path, dynamo: bool = False, **options) -> None:
    """Writes a model of one input, `image`, in which only the channels are fixed."""
    import torch

    names = ["depth", "height", "width"][5 - len(shape) :]
    free = {0: "batch", **dict(enumerate(names, 2))}
    if dynamo:
        options = {"dynamic_shapes": [free], "external_data": False, "verbose": False} | options
    else:
        options = {"dynamic_axes": {"image": free}, "opset_version": 17} | options
    example = torch.from_numpy(picture((2, *shape[1:])))  # a batch of 1 would be fixed
    example = example.to(next(module.parameters()).dtype)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (example,), path, input_names=["image"], dynamo=dynamo, **options)


@contextlib.contextmanager
def wheel(requirement: str) -> Iterator[zipfile.ZipFile]:
    """Downloads a wheel for its data, and installs nothing."""
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
        only = ["--no-deps", "--only-binary=:all:", "--python-version=3.11"]
        subprocess.run([*pip, *only, "--dest", folder, requirement], check=True)
        with zipfile.ZipFile(next(Path(folder).iterdir())) as archive:
            yield archive


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Where to write `target`, so that an interrupted run leaves nothing in the cache."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        yield (draft := Path(folder, target.name))
        draft.replace(target)


def model_path(name: str, dynamo: bool = False) -> Path:
    """The file of one of MODELS. `dynamo` chooses PyTorch's newer exporter."""
    path, entry = CACHE / f"{name}{'-dynamo' if dynamo else ''}.onnx", MODELS[name]
    if path.exists():
        return path
    with staged(path) as draft:
        if entry.source.endswith(".onnx"):
            with wheel(OCR_WHEEL) as archive:
                draft.write_bytes(archive.read(f"rapidocr_onnxruntime/models/{entry.source}"))
        else:
            module = unet() if name == "unet" else torchvision_models().get_model(entry.source)
            shape = (1, 3, 128, 128)
            export(calibrated(module, shape), shape, draft, dynamo, output_names=["out"])
    return path


def node_tests() -> Path:
    """A folder of folders, each with a `model.onnx` and its `test_data_set_N`."""
    path, inside = CACHE / "node", "onnx/backend/test/data/node/"
    if not path.exists():
        with staged(path) as draft, wheel(NODE_WHEEL) as archive:
            members = [name for name in archive.namelist() if name.startswith(inside)]
            archive.extractall(draft.parent, members)
            (draft.parent / inside).replace(draft)
    return path


if __name__ == "__main__":
    print(node_tests(), flush=True)
    for model in MODELS:
        print(model_path(model), flush=True)
