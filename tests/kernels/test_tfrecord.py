import base64
import bz2
import gzip
import io
import json
import multiprocessing
import struct
import subprocess
import sys
import tarfile
import zlib
from dataclasses import dataclass

import crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import opserve_kernels as kernels
from opserve_kernels.records.tfrecord import stream

ROWS = [
    {
        "features": {"id": 0, "tags": ["a", "b"], "x": 0.1, "never": {}},
        "feature_lists": {"t": [[1], {}]},
    },
    {"features": {"id": 2**60, "tags": {"bytes": []}, "x": {}}},
    {
        "features": {"id": 2, "tags": ["a"], "x": float("nan"), "a,b/c": b"\xff\0"},
        "feature_lists": {"t": []},
    },
]
RECORDS = kernels.encode_examples(ROWS)


def framed(records):
    """The file format, by an independent CRC."""

    def checked(data):
        crc = crc32c.crc32c(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return b"".join(checked(struct.pack("<Q", len(record))) + checked(record) for record in records)


def snappy(data, block=40):
    parts = (
        pa.compress(data[at : at + block], "snappy", True) for at in range(0, len(data), block)
    )
    return b"".join(struct.pack(">I", len(part)) + part for part in parts)


def never_closed(data):
    deflater = zlib.compressobj(wbits=31)
    return deflater.compress(data) + deflater.flush(zlib.Z_PARTIAL_FLUSH)


PLAIN = framed(RECORDS)
LAST = len(framed(RECORDS[:2]))


@pytest.fixture
def save(tmp_path):
    def write(data, name="data"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(stream, "_BLOCK_BYTES", 50)


def numbered(first, stop):
    return kernels.encode_examples([{"features": {"id": n}} for n in range(first, stop)])


@pytest.mark.parametrize(
    ("data", "compression"),
    [
        (PLAIN, "none"),
        (gzip.compress(PLAIN), "gzip"),
        (gzip.compress(PLAIN[:20]) + gzip.compress(PLAIN[20:]) + bytes(512), "gzip"),
        (zlib.compress(PLAIN), "zlib"),
        (zlib.compress(PLAIN, wbits=-15), "deflate"),
        (snappy(PLAIN), "snappy"),
    ],
    ids=["plain", "gzip", "members", "zlib", "deflate", "snappy"],
)
def test_compression_is_told_from_content(api, save, small_blocks, data, compression):
    path = save(data, "misleading.zip")
    assert list(api.read_tfrecord(path)) == RECORDS
    assert api.inspect_tfrecord(path).compression == compression


@pytest.mark.parametrize(
    ("records", "kind"),
    [
        ([], "example"),
        ([b""], "example"),
        ([bytes(0x8B1F)], "other"),
        ([b"\x28\x01"], "other"),
        ([b"hi", b""], "other"),
    ],
)
def test_any_payload_is_counted_and_read(api, save, records, kind):
    report = api.inspect_tfrecord(path := save(framed(records)))
    assert (report.records, report.kind, report.compression) == (len(records), kind, "none")
    assert list(api.read_tfrecord(path)) == records


@pytest.mark.parametrize(
    ("data", "kept", "says"),
    [
        (PLAIN[: LAST + 5], 2, f"record 2, at byte {LAST}: the file ends inside"),
        (PLAIN[:-1], 2, "ends 1 bytes early"),
        (PLAIN[:-6] + b"?" + PLAIN[-5:], 2, "payload fails the CRC"),
        (PLAIN[:LAST] + b"?" + PLAIN[LAST + 1 :], 2, "length fails the CRC"),
        (gzip.compress(PLAIN)[:-8], 3, "gzip stream is cut short"),
        (gzip.compress(PLAIN)[:-8] + bytes(8), 3, "gzip stream is damaged"),
        (b"name,age\nx,1\ny,2\n", 0, "not a TFRecord file"),
        (b"x y z\n1 2 3\n4 5 6\n", 0, "not a TFRecord file"),
        (b"80,1\n", 0, "not a TFRecord file"),
        (bz2.compress(PLAIN), 0, "a bzip2 file"),
        (never_closed(PLAIN), 3, "flushed it but never closed it"),
        (snappy(PLAIN) + b"\0\0\0\2\xff\xff", 3, "snappy stream is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_and_salvage(api, save, tmp_path, data, kept, says):
    path = save(data)
    with pytest.raises(kernels.DataLoss, match=says):
        api.convert_tfrecord(path, tmp_path / "out.arrow", limit=1)
    assert list(tmp_path.iterdir()) == [path]
    report = api.inspect_tfrecord(path, salvage=True)
    assert report.records == kept and says in report.notes[0]
    assert report.dropped_bytes == (0 if kept == 3 else len(data) - len(framed(RECORDS[:kept])))
    with pytest.warns(UserWarning, match=says):
        assert list(api.read_tfrecord(path, salvage=True)) == RECORDS[:kept]


def test_inspect(api, save, small_blocks):
    report = api.inspect_tfrecord(save(PLAIN))
    ids, tags, x = (report.features[key] for key in ("id", "tags", "x"))
    assert (report.kind, report.skipped) == ("sequence_example", ["never"])
    assert (ids.dtype, ids.min, ids.max, sum(ids.histogram.counts)) == ("int64", 0, 2**60, 3)
    assert (tags.present, tags.min_length, tags.max_length, tags.max_bytes) == (3, 0, 2, 1)
    assert [(top.value, top.count) for top in tags.top] == [(b"a", 2), (b"b", 1)]
    assert (x.present, x.min, x.non_finite) == (2, 0.1, 1)
    assert report.feature_lists["t"].max_steps == 2
    assert [spec["type"] for spec in report.spec.features.values()] == [
        "ragged",
        "fixed_len",
        "ragged",
        "ragged",
    ]
    for batch in (
        api.parse_examples(RECORDS, report.spec),
        api.parse_examples(RECORDS, **report.spec),
    ):
        assert batch.features["id"].tolist() == [0, 2**60, 2]
        assert batch.feature_lists["t"].values.tolist() == [1]


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_histograms_stay_exact_as_their_range_grows(save, small_blocks, rng, dtype):
    values = (rng.standard_normal((40, 9)) * np.logspace(0, 6, 40)[:, None]).astype(dtype)
    path = save(framed(kernels.encode_examples([{"features": {"v": row}} for row in values])))
    stats = kernels.inspect_tfrecord(path).features["v"]
    assert stats.histogram.counts == np.histogram(values, stats.histogram.edges)[0].tolist()
    assert stats.mean == pytest.approx(values.mean(dtype=float))


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_tables(api, save, tmp_path, small_blocks, suffix):
    output = tmp_path / f"out.{suffix}"
    assert api.convert_tfrecord(save(PLAIN), output).records == 3
    table = (
        pq.read_table(output)
        if suffix == "parquet"
        else pa.ipc.open_stream(output.read_bytes()).read_all()
    )
    table.validate(full=True)
    columns = table.to_pydict()
    assert columns["id"] == [[0], [2**60], [2]]
    assert columns["tags"] == [[b"a", b"b"], [], [b"a"]]
    assert columns["a,b/c"] == [None, None, [b"\xff\0"]]
    assert columns["never"] == [None] * 3 and columns["x"][:2] == [[np.float32(0.1)], None]
    assert columns["feature_lists"] == [{"t": [[1], None]}, {"t": None}, {"t": []}]


def test_jsonl_with_a_choice_of_keys_and_records(api, save, tmp_path, small_blocks):
    output = tmp_path / "out.jsonl"
    api.convert_tfrecord(save(PLAIN), output, features=["x", "a,b/c"], offset=1, limit=5)
    assert list(map(json.loads, output.read_text().splitlines())) == [
        {"features": {"x": {}}},
        {"features": {"x": {"float32": ["NaN"]}, "a,b/c": {"bytes": [{"b64": "/wA="}]}}},
    ]
    api.convert_tfrecord(save(PLAIN), output, format="records", offset=1, limit=1)
    assert base64.b64decode(output.read_text()) == RECORDS[1]


def test_what_convert_refuses(api, save, tmp_path):
    mixed = save(framed([*numbered(0, 1), *kernels.encode_examples([{"features": {"id": "x"}}])]))
    assert api.inspect_tfrecord(mixed).skipped == ["id"]
    for options, says in [
        ({"output": tmp_path / "o.parquet"}, "record 1, key 'id': found bytes beside int64"),
        ({"output": tmp_path / "o.jsonl", "features": ["idd"]}, "did you mean 'id'"),
        ({"output": tmp_path / "o.csv"}, "format: is required"),
        ({"output": mixed, "format": "jsonl"}, "also an input"),
    ]:
        with pytest.raises(kernels.InvalidArgument, match=says):
            api.convert_tfrecord(mixed, **options)
    assert list(tmp_path.iterdir()) == [mixed]


@pytest.mark.parametrize(
    ("name", "inflate"), [("a", bytes), ("a.gz", gzip.decompress), ("a.zlib", zlib.decompress)]
)
def test_written_files(tmp_path, rng, name, inflate):
    records = [rng.bytes(size) for size in range(40)]
    assert kernels.write_tfrecord(tmp_path / name, iter(records)) == 40
    assert inflate((tmp_path / name).read_bytes()) == framed(records)
    with pytest.raises(kernels.InvalidArgument, match=r"records\[1\]"):
        kernels.write_tfrecord(tmp_path / name, [b"", {}])
    assert list(kernels.read_tfrecord(tmp_path / name)) == records


def ids_of_shard(pattern, shard):
    batches = kernels.read_batches(pattern, {"id": {"dtype": "int64"}}, batch_size=7, shard=shard)
    return [batch.features["id"].tolist() for batch in batches]


@pytest.mark.parametrize("shards", [1, 2, 3, 5])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_shards_cover_each_record_once_in_forked_workers(save, tmp_path, small_blocks, shards):
    for part in range(3):
        save(framed(numbered(20 * part, 20 * part + 20)), f"train-{part}")
    pattern = str(tmp_path / "train-*")
    assert sum(ids_of_shard(pattern, (0, 1)), []) == list(range(60))  # noqa: RUF017
    with multiprocessing.get_context("fork").Pool(2) as workers:
        found = workers.starmap(ids_of_shard, [(pattern, (n, shards)) for n in range(shards)])
    assert sorted(n for shard in found for batch in shard for n in batch) == list(range(60))
    assert {len(batch) for shard in found for batch in shard[:-1]} == {7}


def test_an_error_in_a_batch_names_the_file_and_its_record(save):
    paths = [save(framed(numbered(0, 3)), "good"), save(framed([*numbered(0, 2), b""]), "bad")]
    with pytest.raises(kernels.InvalidArgument, match="bad: record 2 has no key 'id'"):
        ids_of_shard(paths, (0, 1))
    with pytest.raises(FileNotFoundError):
        kernels.read_tfrecord("nothing-*.tfrecord")


def read_table(path):
    return pq.read_table(path).to_pydict()


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl"])
def test_other_protos_are_refused(api, save, tmp_path, suffix):
    events = save(framed([b"\x09" + struct.pack("<d", 1.5) + b"\x10\x07"] * 7))
    with pytest.raises(kernels.DataLoss, match="record 0 is another kind of protobuf"):
        api.convert_tfrecord(events, tmp_path / f"o.{suffix}")
    with pytest.raises(kernels.InvalidArgument, match="2 records have no features"):
        api.convert_tfrecord(save(framed([b"", b""])), tmp_path / "o.parquet")
    assert list(tmp_path.iterdir()) == [events]


@pytest.mark.parametrize("part", [{"limit": 1}, {"offset": 1, "limit": 1}])
def test_a_choice_of_keys_in_a_part_of_a_file(api, save, tmp_path, small_blocks, part):
    for name in ("o.jsonl", "o.parquet"):
        with pytest.raises(kernels.InvalidArgument, match=r"no record has the key 'tgas'.*'tags'"):
            api.convert_tfrecord(save(PLAIN), tmp_path / name, features=["id", "tgas"], **part)
    assert api.convert_tfrecord(save(PLAIN), tmp_path / name, features=["a,b/c"], **part).records
    assert read_table(tmp_path / name) == {"a,b/c": [None]}


def test_an_open_file_can_be_read_again_and_by_two_readers(save, small_blocks):
    with save(b"head" + PLAIN).open("rb") as file:
        file.read(4)
        spec = kernels.inspect_tfrecord(file).spec
        assert len(next(kernels.read_batches(file, spec)).features["id"]) == 3
        pairs = zip(kernels.read_tfrecord(file), kernels.read_tfrecord(file), strict=True)
        assert list(pairs) == [(record, record) for record in RECORDS]
    with save(b"text").open() as file, pytest.raises(kernels.InvalidArgument, match='"rb"'):
        kernels.inspect_tfrecord(file)


@pytest.mark.parametrize("compress", [bytes, gzip.compress, snappy])
def test_a_stream_with_nothing_but_short_reads(compress):
    class Trickle:
        def read(self, size):
            return source.read(min(size, 3))

    source, stream = io.BytesIO(compress(PLAIN)), Trickle()
    assert list(kernels.read_tfrecord(stream)) == RECORDS
    with pytest.raises(kernels.InvalidArgument, match="was read before"):
        kernels.inspect_tfrecord(stream)


def test_an_output_is_compressed_as_named_and_keeps_its_mode(api, save, tmp_path, small_blocks):
    source, output = save(PLAIN), save(b"old", "y.jsonl.gz")
    output.chmod(0o600)
    for options in ({"format": "jsonl"}, {}):
        api.convert_tfrecord(source, output, **options)
        assert len(gzip.decompress(output.read_bytes()).splitlines()) == 3
    assert output.stat().st_mode & 0o777 == 0o600
    api.convert_tfrecord(source, output := tmp_path / "y.arrow.zlib")
    assert pa.ipc.open_stream(zlib.decompress(output.read_bytes())).read_all().num_rows == 3
    with pytest.raises(kernels.InvalidArgument, match="zst cannot be written"):
        api.convert_tfrecord(source, tmp_path / "y.jsonl.zst", format="jsonl")


@pytest.mark.parametrize(
    "program",
    [
        "import sys, opserve_kernels as k; k.write_tfrecord('o',k.read_tfrecord(sys.stdin.buffer))",
        # As on a system that has no nameless files.
        "import os, opserve_app.cli.commands as cli; del os.O_TMPFILE; cli.main()",
    ],
)
def test_a_terminated_writer_leaves_nothing(tmp_path, program):
    command = [sys.executable, "-c", program, "convert", "/dev/stdin", "-o", "o.records"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=tmp_path) as writer:
        writer.stdin.write(framed([bytes(10**6)] * 5))
        writer.terminate()
    assert writer.returncode and not list(tmp_path.iterdir())


@dataclass
class OnlyReads:
    """As a dataclass, it has no hash either."""

    source: io.BytesIO

    def read(self, size=-1):
        return self.source.read(size)


def member_of_a_piped_archive():
    archive, member = io.BytesIO(), tarfile.TarInfo("a")
    member.size = len(PLAIN)
    with tarfile.open(fileobj=archive, mode="w") as writer:
        writer.addfile(member, io.BytesIO(PLAIN))
    reader = tarfile.TarFile.open(fileobj=OnlyReads(io.BytesIO(archive.getvalue())), mode="r|")
    return reader.extractfile(reader.next())


@pytest.mark.parametrize(
    "opened",
    [
        lambda: OnlyReads(io.BytesIO(PLAIN)),
        lambda: gzip.GzipFile(fileobj=OnlyReads(io.BytesIO(gzip.compress(PLAIN)))),
        member_of_a_piped_archive,
    ],
    ids=["unhashable", "gzip, which claims to seek", "tar, which fails to say"],
)
def test_a_stream_that_cannot_seek_is_read_once(opened):
    file = opened()
    assert list(kernels.read_tfrecord(file)) == RECORDS
    with pytest.raises(kernels.InvalidArgument, match="was read before"):
        kernels.inspect_tfrecord(file)


@pytest.mark.parametrize("files", [PLAIN, [7], None], ids=type)
def test_what_is_neither_paths_nor_an_open_file(files):
    with pytest.raises(kernels.InvalidArgument, match="files: must be paths, URLs or open files"):
        kernels.inspect_tfrecord(files)


def test_a_gzip_file_cut_before_its_first_record(save):
    with pytest.raises(kernels.DataLoss, match=r"is cut short$"):
        kernels.inspect_tfrecord(save(gzip.compress(PLAIN)[:10]))


@pytest.mark.parametrize("suffix", ["snappy", "deflate", "Z", "tgz"])
def test_no_plain_text_goes_under_a_compressed_name(save, tmp_path, suffix):
    with pytest.raises(kernels.InvalidArgument, match="cannot be written"):
        kernels.convert_tfrecord(save(PLAIN), tmp_path / f"y.jsonl.{suffix}", format="jsonl")


@pytest.mark.parametrize("output", ["-", "/dev/stdout"])
def test_standard_output_keeps_what_it_is_appended_to(save, output):
    rows = [{"features": {"a": bytes(10**6)}}] * 5 + [{"features": {"late": 1}}]
    command = [sys.executable, "-m", "opserve_app", "convert", "--format=arrow", "-o", output]
    with (log := save(b"earlier", "log")).open("ab") as file:
        source = save(framed(kernels.encode_examples(rows)))
        subprocess.run([*command, source], stdout=file, check=True)
    assert log.read_bytes().startswith(b"earlier")
    assert pa.ipc.open_stream(log.read_bytes()[7:]).read_all().shape == (6, 2)


def test_records_that_are_scalar_tensors_are_written(tmp_path):
    kernels.write_tfrecord(tmp_path / "o", [np.array(record, object) for record in RECORDS])
    assert (tmp_path / "o").read_bytes() == PLAIN
    with pytest.raises(kernels.InvalidArgument, match=r"records\[0\]"):
        kernels.write_tfrecord(tmp_path / "o", [np.ones(2)])


def test_a_snappy_block_too_large_to_read_is_not_called_damaged(save):
    data = snappy(PLAIN) + snappy(bytes(65 << 20), 65 << 20)
    with pytest.raises(kernels.DataLoss, match="states a block of over 64 MiB"):
        kernels.inspect_tfrecord(save(data))
