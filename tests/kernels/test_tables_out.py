"""Flat tables, schemas, samples and shards."""

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import opserve_kernels as kernels
from opserve_kernels.records.tfrecord import stream
from tests.onnx_graphs import load, model_of


def save(path, *rows):
    kernels.write_tfrecord(path, kernels.encode_examples([{"features": row} for row in rows]))
    return path


def ids(files):
    return kernels.read_arrow(files, flatten=True).read_all()["id"].to_pylist()


@pytest.fixture
def numbered(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "_BLOCK_BYTES", 700)
    return save(tmp_path / "numbered", *({"id": n, "x": n / 2} for n in range(1000)))


@pytest.mark.parametrize(
    ("name", "read"), [("t.parquet", pq.read_table), ("t.feather", pyarrow.feather.read_table)]
)
def test_flatten_looks_at_every_record(api, tmp_path, monkeypatch, name, read):
    monkeypatch.setattr(stream, "_BLOCK_BYTES", 50)
    usual = {"id": 1, "tags": "a", "blob": "a", "name": "é"}
    path = save(tmp_path / "data", *[usual] * 9, {"tags": ["a", "b"], "blob": b"\xff", "x": 0.5})
    api.convert_tfrecord(path, tmp_path / name, flatten=True)
    table = read(tmp_path / name)
    assert table.to_pylist()[8:] == [
        {"blob": b"a", "id": 1, "name": "é", "tags": ["a"], "x": None},
        {"blob": b"\xff", "id": None, "name": None, "tags": ["a", "b"], "x": 0.5},
    ]
    assert kernels.read_arrow(path, flatten=True).read_all().to_pylist() == table.to_pylist()


def test_with_a_schema_shards_have_the_same_columns(tmp_path):
    shards = save(tmp_path / "a", {"x": 1, "extra": 0}), save(tmp_path / "b", {"x": 0.5, "s": "s"})
    with pytest.raises(kernels.InvalidArgument, match=r"float32 beside int64.*schema"):
        kernels.read_arrow(shards)
    schema = {"x": kernels.FixedLenFeature([], "float32"), "s": ["string"]}
    tables = [kernels.read_arrow(each, schema=schema, flatten=True).read_all() for each in shards]
    assert pa.concat_tables(tables).to_pydict() == {"x": [1.0, 0.5], "s": [None, ["s"]]}
    kernels.convert_tfrecord(shards, tmp_path / "one.tfrecord", schema=schema)
    assert kernels.read_arrow(tmp_path / "one.tfrecord", flatten=True).read_all()[
        "x"
    ].to_pylist() == [1, 0.5]


@pytest.mark.parametrize(
    ("value", "wanted", "says"),
    [(0.5, "int64", "0.5 does not fit"), (2**24 + 1, "float32", "16777217 does not fit"),
     ([1, 2], "int64", "has 2 values"), (b"\xff", "string", "is not UTF-8"),
     ("a", "int64", "found bytes")],
)  # fmt: skip
def test_a_schema_never_changes_a_value(tmp_path, value, wanted, says):
    path = save(tmp_path / "data", {}, {"x": value})
    with pytest.raises(kernels.InvalidArgument, match=f"record 1, key 'x': {says}"):
        kernels.read_arrow(path, schema={"x": wanted}, flatten=True).read_all()


def test_shards_are_even_and_keep_the_order(numbered, tmp_path):
    assert kernels.convert_tfrecord(numbered, tmp_path / "out.tfrecord@3.gz").records == 1000
    shards = sorted(tmp_path.glob("out*"))
    assert [each.name for each in shards] == [f"out.tfrecord-0000{n}-of-00003.gz" for n in range(3)]
    assert [len(ids(each)) for each in shards] == [334, 333, 333]
    assert kernels.inspect_tfrecord(shards).compression == "gzip"
    assert ids(tmp_path / "out.tfrecord@3") == list(range(1000))


def test_a_sample_depends_on_its_seed_alone(api, numbered, tmp_path):
    wanted = np.flatnonzero(np.random.default_rng(5).random(1000) < 0.2).tolist()[3:103]
    options = {"sample": 0.2, "seed": 5, "offset": 3, "limit": 100, "features": ["id"]}
    api.convert_tfrecord(numbered, tmp_path / "one.tfrecord", **options)
    kernels.convert_tfrecord(numbered, tmp_path / "many@7", **options)
    assert ids(tmp_path / "one.tfrecord") == ids(tmp_path / "many@7") == wanted
    assert list(kernels.inspect_tfrecord(tmp_path / "one.tfrecord").features) == ["id"]


def test_no_shard_appears_unless_all_do(tmp_path):
    path = save(tmp_path / "data", *[{"x": 1}] * 9, {"x": 0.5})
    with pytest.raises(kernels.InvalidArgument, match="record 9"):
        kernels.convert_tfrecord(path, tmp_path / "out@4", schema={"x": "int64"})
    assert list(tmp_path.iterdir()) == [path]


def test_base64_under_a_tfrecord_name_gets_a_warning(numbered, tmp_path):
    with pytest.warns(UserWarning, match="writes base64 text"):
        kernels.convert_tfrecord(numbered, tmp_path / "x.tfrecord", format="records")


@pytest.mark.parametrize("rows", ["N", "2"])
def test_a_model_takes_the_columns_of_a_table(tmp_path, rows):
    model = load(
        model_of(f"(float[{rows},2,2] x) => (float[{rows},2,2] y)", "y = Neg(x)"), tmp_path
    )
    path = save(tmp_path / "data", *({"id": n, "x": [n + 0.5] * 4} for n in range(5)))
    table = kernels.read_arrow(path, flatten=True).read_all()
    scored = model({name: table[name].to_numpy() for name in table.column_names})
    assert model(table).to_pydict() == {name: each.tolist() for name, each in scored.items()}
    assert list(scored) == ["id", "y"] and scored["id"].tolist() == list(range(5))
    assert scored["y"].tolist() == [[[-n - 0.5] * 2] * 2 for n in range(5)]


def test_a_table_with_an_at_in_its_name_is_one_file(api, numbered, tmp_path):
    with pytest.warns(UserWarning, match="is one file"):
        api.convert_tfrecord(numbered, tmp_path / "run@2.parquet")
    assert pq.read_table(tmp_path / "run@2.parquet").num_rows == 1000
