"""ONNX's dtypes, and the tensors that a file holds or points to."""

import math
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from opserve_kernels.formats.importer import Unsupported
from opserve_schema.errors import DataLoss, brief
from opserve_schema.saved import TensorType
from opserve_schema.tensors.dtypes import BY_NAME, BYTES, Array, from_raw
from opserve_schema.tensors.tensor import Operand

DTYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64",
    8: "bytes", 9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64",
}  # fmt: skip
_EXTERNAL = 1


def dtype_name(code: int) -> str:
    from onnx import TensorProto

    if code not in DTYPES:
        is_named = code in TensorProto.DataType.values()
        raise Unsupported(f"the dtype {TensorProto.DataType.Name(code) if is_named else code}")
    return DTYPES[code]


def read_type(value: Any) -> TensorType:
    """Exporters write a free size as a name, as nothing, or as -1 or 0."""
    if (kind := value.type.WhichOneof("value")) != "tensor_type":
        raise Unsupported(f"a value of {kind or 'no type'}")
    tensor = value.type.tensor_type
    dtype = BY_NAME[dtype_name(tensor.elem_type)]
    if not tensor.HasField("shape"):
        raise Unsupported("a tensor of unknown rank")
    return TensorType(dtype, tuple(max(size.dim_value, 0) or None for size in tensor.shape.dim))


def read_array(tensor: Any, model: Path) -> Array:
    from onnx import numpy_helper

    dtype, shape = BY_NAME[dtype_name(tensor.data_type)], tuple(tensor.dims)
    try:
        if min(shape, default=0) < 0:
            raise ValueError("a size is negative")
        if dtype == BYTES:
            return np.array(list(tensor.string_data), BYTES).reshape(shape)
        if tensor.data_location == _EXTERNAL:
            raw = _read_external(tensor, math.prod(shape) * dtype.itemsize, model)
        elif not (raw := tensor.raw_data):
            return numpy_helper.to_array(tensor)
        return from_raw(raw, dtype, shape)
    except (ValueError, TypeError, OverflowError, OSError) as error:
        name = f"the tensor {brief(tensor.name)}, {Operand(dtype, shape)},"
        raise DataLoss(f"{name} has the wrong data: {getattr(error, 'strerror', error)}") from None


def _read_external(tensor: Any, size: int, model: Path) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    file = (model.parent / location).resolve()
    # In a hub's cache, both files are links into one other folder.
    folders = model.parent.resolve(), model.resolve().parent
    if PurePath(location).is_absolute() or not any(map(file.is_relative_to, folders)):
        raise Unsupported(f"external data at {brief(location)}, outside the model's folder,")
    if not file.is_file():
        raise ValueError(f"its file {brief(location)} is missing")
    offset, left = int(entries.get("offset", 0)), file.stat().st_size
    length = int(entries.get("length", size))
    if length != size or not 0 <= offset <= left - size:
        raise ValueError(
            f"it takes {size:,} bytes, and is said to be {length:,} from byte {offset:,} of "
            f"{brief(location)}, which has {left:,}"
        )
    with file.open("rb") as data:
        data.seek(offset)
        return bytes(data.read(size))
