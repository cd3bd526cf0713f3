"""Examples as plain dicts and lists: what `decode_examples` gives and `encode_examples` takes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, TypeAlias

import numpy as np
import orjson

from opserve_schema import budget
from opserve_schema.errors import InvalidArgument, brief, join_path, not_one_of, within
from opserve_schema.records.features import KINDS, SECTIONS, read_key
from opserve_schema.tensors.dtypes import BY_NAME, SLICE
from opserve_schema.tensors.json_writer import PIECE_BYTES, bytes_form, print_array, print_plain
from opserve_schema.tensors.tensor import Sources
from opserve_schema.tensors.values import Values, natural_dtype

_FLOATS = "floats"  # NumPy's, which become float32 though nobody said so

Row: TypeAlias = dict[str, Any]
Place: TypeAlias = tuple[Any, ...]  # the index, section and key, and in a feature list the step


def read_rows(given: object, sources: Sources) -> list[Row]:
    """Checks examples, and gives every plain value the kind that its key has in all of them."""
    if not isinstance(given, list | tuple):
        raise InvalidArgument(f"must be a list of examples, got {brief(given)}")
    reader = _RowReader(sources.infinities_are_overflow)
    rows = [reader.read_row(index, row) for index, row in enumerate(given)]
    reader.convert_values()
    return rows


class _RowReader:
    """Converts the values of each key together, which is what makes many small features fast."""

    def __init__(self, infinities_are_overflow: bool) -> None:
        self._infinities_are_overflow = infinities_are_overflow
        self._pending: dict[Place, list[tuple[Place, list[Any], Row]]] = defaultdict(list)

    def read_row(self, index: int, given: object) -> Row:
        if not isinstance(given, Mapping):
            raise _fault(f'must be like {{"features": {{...}}}}, got {brief(given)}', (index,))
        row: Row = {}
        for section, entries in given.items():
            if section not in SECTIONS:
                reason = not_one_of(section, SECTIONS).reason
                raise _fault(f'{reason} (keys go inside {{"features": {{...}}}})', (index,))
            if not isinstance(entries, Mapping):
                raise _fault(f"must map keys to values, got {brief(entries)}", (index, section))
            budget.spend_on([len(entries)], 8 * budget.OBJECT_BYTES)
            read = self._read_feature if section == "features" else self._read_steps
            row[section] = {
                read_key(key): read((index, section, read_key(key)), value)
                for key, value in entries.items()
                if value is not None
            }
        return row

    def _read_steps(self, place: Place, given: object) -> list[Row]:
        if not isinstance(given, list | tuple | np.ndarray):
            raise _fault(f"must be a list with a feature for each step, got {brief(given)}", place)
        budget.spend_on([len(given)], 8 * budget.OBJECT_BYTES)
        return [self._read_feature((*place, step), value) for step, value in enumerate(given)]

    def _read_feature(self, place: Place, given: Any) -> Row:
        feature: Row = {}
        kind = None
        if given is None:
            return feature
        if isinstance(given, dict) and given.keys() != {"b64"}:
            if not given:
                return feature
            (kind, given), *others = given.items()
            if others or kind not in KINDS:
                found = brief([kind, *dict(others[:10])])
                raise _fault(f"must have one of int64, float32 or bytes, got {found}", place)
        if isinstance(given, np.ndarray | np.generic):
            kind = kind or {"f": _FLOATS, "i": "int64", "u": "int64"}.get(given.dtype.kind)
            given = given.ravel().tolist()
        values = list(given) if isinstance(given, list | tuple) else [given]
        if not values and kind is None:
            raise _fault('a plain [] has no kind; write {"int64": []}, or {} for no kind', place)
        self._pending[*place[1:3], kind].append((place, values, feature))
        return feature

    def convert_values(self) -> None:
        for (section, key, kind), features in self._pending.items():
            flat = self._values(list(chain.from_iterable(values for _, values, _ in features)))
            if kind is None:
                floats_nearby = {(section, key, "float32"), (section, key, _FLOATS)}
                natural = natural_dtype(
                    [flat], "fO" if floats_nearby & self._pending.keys() else "ifO"
                )
                kind = {"f": _FLOATS, "O": "bytes"}.get(natural.kind, "int64")
            inferred, kind = kind == _FLOATS, "float32" if kind == _FLOATS else kind
            try:
                converted = iter(flat.to_array(BY_NAME[kind]).tolist())
            except InvalidArgument:
                for place, values, _ in features:  # again, one by one, to say where
                    with within(*place):
                        self._values(values).to_array(BY_NAME[kind])
                raise
            for _, values, feature in features:
                feature[kind] = list(islice(converted, len(values)))
            if inferred and ((blanks := _lost_to_a_blank(flat.flat)) or int in flat.types):
                _check_integers_kept(features, whole_floats=blanks)

    def _values(self, flat: list[Any]) -> Values:
        types = set(map(type, flat))
        if any(issubclass(kind, np.generic) for kind in types):
            return self._values([v.item() if isinstance(v, np.generic) else v for v in flat])
        return Values((len(flat),), flat, types, self._infinities_are_overflow)


def _lost_to_a_blank(values: list[Any]) -> bool:
    """Whether these look like integers that pandas made floats of, to have NaN for a blank."""
    numbers = [value for value in values if value == value and value != "NaN"]
    return len(numbers) < len(values) and all(
        type(number) is not str and abs(number) <= 2**63 and number % 1 == 0 for number in numbers
    )


def _check_integers_kept(features: list[tuple[Place, list[Any], Row]], whole_floats: bool) -> None:
    for place, values, feature in features:
        for value, stored in zip(values, feature["float32"], strict=True):
            if (whole_floats or type(value) is int) and stored == stored and value != stored:
                raise _fault(
                    f"{brief(int(value))} would become {stored:.1f}, as other values make this key "
                    'float32; write None for a missing value, or {"float32": [...]} to round',
                    place,
                )


def _fault(reason: str, place: Place) -> InvalidArgument:
    return InvalidArgument(reason, join_path(*place))


def each_feature(rows: Sequence[Row]) -> Iterator[Row]:
    for row in rows:
        yield from row.get("features", {}).values()
        yield from chain.from_iterable(row.get("feature_lists", {}).values())


def print_rows(
    rows: Sequence[Row], int64_as_string: bool, size: int, separator: bytes
) -> Iterator[bytes]:
    """The rows as JSON, in pieces. `size` is that of their records. This uses the rows up."""
    for kind in ("float32", "int64") if int64_as_string else ("float32",):
        features = [feature for feature in each_feature(rows) if kind in feature]
        values = np.fromiter(chain.from_iterable(f[kind] for f in features), BY_NAME[kind])
        printed = chain.from_iterable(
            b"".join(print_array(values[at : at + SLICE], int64_as_string))[1:-1].split(b",")
            for at in range(0, len(values), SLICE)
        )
        for feature in features:
            text = b",".join(islice(printed, len(feature[kind])))
            feature[kind] = orjson.Fragment(b"[%b]" % text)
    if size <= PIECE_BYTES:
        yield separator.join([orjson.dumps(row, default=bytes_form) for row in rows])
        return
    for index, row in enumerate(rows):
        yield separator if index else b""
        yield from print_plain(row)
