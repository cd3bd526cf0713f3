"""Files over HTTP whose statistics cannot cover every record or value."""

import json

import pytest

import opserve_kernels as kernels


def examples(values):
    return list(kernels.encode_examples([{"features": {"v": value}} for value in values]))


@pytest.fixture
def post(server, tmp_path):
    def send(route, records):
        kernels.write_tfrecord(path := tmp_path / "a", records)
        return server.http.post(f"/v1/tfrecord/{route}", content=path.read_bytes())

    return send


def test_malformed_records_are_left_out_only_when_asked(post):
    records, malformed = examples(range(1000)), [0, 499, 500, 999]
    for index in malformed:
        records[index] = b"\xff\xfe"
    assert post("inspect", records).json()["kind"] == "other"
    report = post("inspect?skip_malformed=true", records).json()
    assert (report["kind"], report["records"]) == ("example", 996)
    assert report["notes"] == [f"malformed records are left out: {malformed}"]
    lines = post("convert?skip_malformed=true", records).text.splitlines()
    kept = [json.loads(line)["features"]["v"]["int64"][0] for line in lines]
    assert kept == [index for index in range(1000) if index not in malformed]


@pytest.mark.parametrize(("count", "kind"), [(100, "example"), (101, "other")])
def test_only_so_many_are_left_out(post, count, kind):
    records = [b"\xff"] * count + examples([1])
    assert post("inspect?skip_malformed=true", records).json()["kind"] == kind


@pytest.mark.parametrize(("distinct", "is_exact"), [(100, True), (3000, False)])
def test_top_counts_say_whether_they_are_exact(post, distinct, is_exact):
    records = examples(str(index % distinct) for index in range(70_000))
    stats = post("inspect", records).json()["features"]["v"]
    assert stats["top_is_exact"] is is_exact
    assert stats["top"][0]["count"] == 70_000 // distinct or not is_exact
