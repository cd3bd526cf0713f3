"""A shortcut for tabular records, where every spec is one value: straight into the results.

It uses the scanner's own readers, and gives way to the scanner as soon as a wanted feature is
anything but a plain single value. So all rules and all errors stay there.
"""

import ctypes
import math
from collections.abc import Mapping
from typing import Any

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


class Scalars:
    """Each way to read gives None if the records need the scanner."""

    def __init__(self, table: KeyTable, specs: Mapping[str, FixedLenFeature]) -> None:
        self._table, self._specs = table, specs
        self._kinds = bytes(KIND_CODES[NAMES[spec.dtype]] for spec in specs.values())
        self._have_axes = any(spec.shape for spec in specs.values())

    @classmethod
    def of(cls, table: KeyTable, specs: Mapping[Key, Feature]) -> "Scalars | None":
        fixed = {key.name: spec for key, spec in specs.items() if isinstance(spec, FixedLenFeature)}
        are_single = all(not spec.decode and math.prod(spec.shape) == 1 for spec in fixed.values())
        return cls(table, fixed) if are_single and len(fixed) == len(specs) else None

    def _bits(self, spans: Spans, stride: int) -> tuple[Array, Array] | None:
        """Values by key and record, and kinds by record and key. A string is its two ends."""
        values = np.empty((len(self._kinds), stride), np.int64)
        kinds = np.zeros((len(spans), len(self._kinds)), np.uint8)
        keys = self._table.slots, self._table.text
        is_plain = _read(spans.addresses, spans.sizes, *keys, values.ravel(), kinds.ravel(), stride)
        return (values, kinds) if is_plain else None

    def columns(self, spans: Spans) -> dict[str, Array] | None:
        count = len(spans)
        stride = count | 24  # off powers of two, which share cache sets
        budget.spend_on((len(self._kinds), stride), 13)
        budget.spend(work=10 * int(spans.sizes.sum()))
        if not (read := self._bits(spans, stride)):
            return None
        values, kinds = read
        complete, features = kinds.tobytes() == self._kinds * count, {}
        for at, (name, spec) in enumerate(self._specs.items()):
            kind, bits, found = self._kinds[at], values[at, :count], kinds[:, at]
            missing, default = slice(0) if complete else found != kind, spec.default_value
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
            features[name] = bits.reshape(count, *spec.shape)
        return features

    def row(self, spans: Spans) -> dict[str, Any] | None:
        """Of a lone record, for which an array for each key would cost ten times as much."""
        read = None if self._have_axes else self._bits(spans, 1)
        if not read or read[1].tobytes() != self._kinds:
            return None
        values, address = read[0].ravel(), int(spans.addresses[0])
        floats, ends = values.view(np.float32), values.view(np.uint32).tolist()
        row: dict[str, Any] = {}
        for at, (name, kind) in enumerate(zip(self._specs, self._kinds, strict=True)):
            if kind == BYTES_LIST:
                row[name] = ctypes.string_at(
                    address + ends[2 * at], ends[2 * at + 1] - ends[2 * at]
                )
            else:
                row[name] = floats[2 * at] if kind == FLOAT_LIST else values[at]
        return row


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
