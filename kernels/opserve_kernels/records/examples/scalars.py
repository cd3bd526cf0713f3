"""A shortcut for tabular records, where every spec is one value: straight into the results.

It uses the scanner's own readers, and gives way to the scanner as soon as a wanted feature is
anything but a plain single value. So all rules and all errors stay there.
"""

import math
from collections.abc import Mapping

import numpy as np

from opserve_kernels.codegen.jit import Bytes, BytesOut, Ints, IntsOut, kernel
from opserve_kernels.records.examples.cells import (
    BYTES_LIST,
    FLOAT_LIST,
    NO_KIND,
    find_key,
    scalar,
    usual_entry,
)
from opserve_kernels.records.examples.keys import Key, KeyTable, Slots, find_slot
from opserve_kernels.records.examples.protobuf import FIELD_1, next_field
from opserve_kernels.records.examples.scan import KIND_CODES
from opserve_kernels.records.spans import Spans, bytes_at, prefetch
from opserve_schema import budget
from opserve_schema.records.features import Feature, FixedLenFeature
from opserve_schema.tensors.dtypes import NAMES, Array


def parse_scalars(
    spans: Spans, table: KeyTable, specs: Mapping[Key, Feature]
) -> dict[str, Array] | None:
    """The features, or None if the specs or the records need the scanner."""
    fixed = [spec for spec in specs.values() if isinstance(spec, FixedLenFeature)]
    if len(fixed) < len(specs) or any(s.decode or math.prod(s.shape) != 1 for s in fixed):
        return None
    count = len(spans)
    stride = count | 24  # off powers of two, which share cache sets
    budget.spend_on((len(fixed), stride), 13)
    budget.spend(work=10 * int(spans.sizes.sum()))
    values, kinds = (
        np.empty((len(fixed), stride), np.int64),
        np.zeros((count, len(fixed)), np.uint8),
    )
    if not _read(
        spans.addresses, spans.sizes, table.slots, table.text, values.ravel(), kinds.ravel(), stride
    ):
        return None
    wanted = bytes(KIND_CODES[NAMES[spec.dtype]] for spec in fixed)
    complete, features = kinds.tobytes() == wanted * count, {}
    for key, spec, bits, found in zip(specs, fixed, values[:, :count], kinds.T, strict=True):
        kind, default = KIND_CODES[NAMES[spec.dtype]], spec.default_value
        missing = slice(0) if complete else found != kind
        if (gaps := len(found[missing]) > 0) and (default is None or found[missing].any()):
            return None
        if kind == BYTES_LIST:
            bits[missing] = 0
            start = bits & 0xFFFFFFFF
            bits = Spans(spans.addresses + start, (bits >> 32) - start, spans).objects()
        elif kind == FLOAT_LIST:
            bits = bits.astype(np.uint32).view(np.float32)
        if gaps and default is not None:
            bits[missing] = default.reshape(1)
        features[key.name] = bits.reshape(count, *spec.shape)
    return features


@kernel()
def _read(
    addresses: Ints,
    sizes: Ints,
    slots: Slots,
    text: Bytes,
    values: IntsOut,
    kinds: BytesOut,
    stride: int,
) -> bool:
    width = len(values) // stride
    for record in range(len(sizes)):
        data = bytes_at(addresses[record], sizes[record])
        prefetch(addresses[min(record + 2, len(sizes) - 1)])
        tag, at, end = next_field(data, 0, len(data))
        if tag != FIELD_1 or end != len(data) or end >= 1 << 31:
            return False
        while at < end:
            tag, start, at = next_field(data, at, end)
            if at < 0 or tag != FIELD_1:
                return False
            key_start, (key_stop, kind) = start + 2, usual_entry(data, start, at)
            if kind == NO_KIND:
                key_start, key_stop = find_key(data, start, at)
                if key_start < 0:
                    return False
            index, is_ascii = find_slot(slots, text, data, key_start, key_stop, 0)
            column = slots[np.uint64(index)].column
            if column < 0 and is_ascii:
                continue
            if column < 0 or kind == NO_KIND:
                return False
            place = np.uint64(column * stride + record)
            is_single, values[place] = scalar(data, key_stop + 6, at, kind)
            kinds[np.uint64(record * width + column)] = kind
            prefetch(values.ctypes.data + 8 * place + 128)
            if not is_single:
                return False
    return True
