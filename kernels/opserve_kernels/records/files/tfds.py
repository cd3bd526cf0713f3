"""A folder that TensorFlow Datasets prepared: the files of its splits, and how to parse them."""

import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from opserve_kernels.records.files.file import File, missing
from opserve_schema.errors import DataLoss, InvalidArgument, brief, not_one_of
from opserve_schema.ops.examples import Spec

INFO, _FEATURES = "dataset_info.json", "features.json"
ALL = "all"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_Specs = Iterator[tuple[str, dict[str, Any]]]


class Prepared:
    """`split` is a name, several joined by `+`, or `all`. A lone split needs no naming."""

    def __init__(self, entries: Mapping[str, File], split: str | None) -> None:
        try:
            lengths = _shard_lengths(json.loads(entries[INFO].read_bytes()), split)
            features = _FEATURES in entries and json.loads(entries[_FEATURES].read_bytes())
            specs = dict(_specs("", features, [])) if features else {}
        except InvalidArgument:
            raise
        except (ValueError, LookupError, TypeError) as error:
            raise DataLoss(f"{entries[INFO]} or {_FEATURES} is not TFDS's: {error!r}") from None
        self.spec = Spec(features=specs, feature_lists={})
        self.files = [entries[name] for name in lengths if name in entries]
        self.absent = [name for name in lengths if name not in entries]
        self.records = {file.path: lengths[file.base.name] for file in self.files}
        if not self.files:
            raise missing(entries[INFO].name, "None of the shards that it lists is there")


def _shard_lengths(info: Any, split: str | None) -> dict[str, int]:
    if (format := info.get("fileFormat", "tfrecord")) != "tfrecord":
        raise InvalidArgument(f"the dataset was prepared as {brief(format)}, not as tfrecord")
    splits = {each["name"]: each for each in info["splits"]}
    if split is None and len(splits) > 1:
        raise InvalidArgument(f"is required; the dataset has {', '.join(splits)}", "split")
    lengths = {}
    for name in splits if split in (None, ALL) else str(split).split("+"):
        if name not in splits:
            raise not_one_of(name, [*splits, ALL], "split")
        counts = splits[name].get("shardLengths", [])
        for at, count in enumerate(counts):
            index, total = f"{at:05}", f"{len(counts):05}"
            parts = {"DATASET": info["name"], "SPLIT": name, "FILEFORMAT": format}
            parts |= {"SHARD_X_OF_Y": f"{index}-of-{total}", "SHARD_INDEX": index}
            file = splits[name].get("filepathTemplate", _TEMPLATE)
            for key, text in (parts | {"NUM_SHARDS": total}).items():
                file = file.replace(f"{{{key}}}", text)
            lengths[file] = int(count)
    return lengths


def _specs(key: str, feature: Any, outer: list[int]) -> _Specs:
    """`outer` has the lengths of the sequences around it, with -1 for one that varies."""
    kind, body = next(((k, v) for k, v in feature.items() if isinstance(v, dict)), ("unknown", {}))
    shape = [int(size) for size in body.get("shape", {}).get("dimensions", [])]
    match kind:
        case "featuresDict":
            for name, inner in sorted(body.get("features", {}).items()):
                yield from _specs(f"{key}/{name}" if key else name, inner, outer)
        case "sequence":
            yield from _specs(key, body["feature"], [*outer, int(body.get("length", -1))])
        case "translation" if not body.get("variableLanguagesPerExample"):
            texts: Any = {language: {"text": {}} for language in body["languages"]}
            yield from _specs(key, {"featuresDict": {"features": texts}}, outer)
        case "image" if not outer and body.get("dtype") == "uint8":
            yield key, {"dtype": "uint8", "shape": shape, "decode": "image"}
        case "tensor" if body.get("encoding") == "bytes" and not outer and shape.count(-1) < 2:
            yield key, {"dtype": body["dtype"], "shape": shape, "decode": "raw"}
        case "tensor" if body.get("encoding", "none") == "none" and shape.count(-1) < 2:
            yield key, _spec(key, body["dtype"], outer + shape, len(outer))
        case "boundingBox":
            yield key, _spec(key, "float32", [*outer, 4], len(outer))
        case "classLabel" | "text" | "image":
            yield key, _spec(key, "int64" if kind == "classLabel" else "string", outer, len(outer))
        case "audio" if not body.get("fileFormat"):
            yield key, _spec(key, body["dtype"], outer + shape, len(outer))
        case _:
            name = feature.get("pythonClassName", kind).rpartition(".")[2]
            warnings.warn(f"{brief(key)}, a {name} of TFDS, needs a spec from you", stacklevel=2)


def _spec(key: str, dtype: str, shape: list[int], sequences: int) -> dict[str, Any]:
    """Numbers come as they are stored: int64 or float32."""
    kind = "bytes" if dtype in ("string", "object") else "float32" if "float" in dtype else "int64"
    if -1 not in shape and sequences < 2:
        return {"dtype": kind, "shape": shape}
    spec: dict[str, Any] = {"type": "ragged", "dtype": kind, "partitions": []}
    if sequences > 1:
        spec["value_key"] = f"{key}/ragged_flat_values"
        levels = range(sequences - 1)
        spec["partitions"] += [{"row_lengths": f"{key}/ragged_row_lengths_{n}"} for n in levels]
    inner = shape[max(sequences, 1) :]
    if -1 not in inner:
        spec["partitions"] += [{"uniform_row_length": size} for size in inner]
    return spec
