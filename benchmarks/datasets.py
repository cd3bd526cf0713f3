"""Training input and tables against their peers: python -m benchmarks.datasets --help."""

import argparse
import io
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from PIL import Image

import opserve_kernels as kernels
from benchmarks.timing import print_row, print_table, race

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
IMAGES, BATCH = 2048, 64


def photo(rng):
    """500 × 375 and about 100 KB, like ImageNet's, with detail at several scales."""
    layers = (
        Image.fromarray(rng.integers(256, size=(375 // n, 500 // n, 3), dtype=np.uint8)).resize(
            (500, 375), Image.BICUBIC
        )
        for n in (1, 4, 32)
    )
    pixels = np.average([np.asarray(each) for each in layers], axis=0, weights=[1, 1, 2])
    Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=92)
    return file.getvalue()


def write_photos(folder):
    rng = np.random.default_rng(0)
    photos = [photo(rng) for _ in range(32)]
    rows = [{"features": {"image": photos[n % 32], "label": n}} for n in range(IMAGES)]
    kernels.write_tfrecord(folder / "photos", kernels.encode_examples(rows))
    kernels.convert_tfrecord(folder / "photos", folder / "photos@8")


def compare(name, count, ours, theirs):
    times = race({"ours": ours} | theirs, rounds=2)
    for peer in theirs:
        print_row(
            name,
            round(count / times["ours"]),
            peer,
            round(count / times[peer]),
            times[peer] / times["ours"],
        )


def images(folder):
    import tensorflow as tf

    def with_tf(antialias):
        spec = {
            "image": tf.io.FixedLenFeature([], tf.string),
            "label": tf.io.FixedLenFeature([], tf.int64),
        }

        def parse(record):
            row = tf.io.parse_single_example(record, spec)
            pixels = tf.io.decode_jpeg(row["image"], 3)
            return tf.image.resize(pixels, [224, 224], antialias=antialias), row["label"]

        files = tf.data.Dataset.list_files(f"{folder}/photos-*", seed=0)
        data = files.interleave(tf.data.TFRecordDataset, 4, num_parallel_calls=tf.data.AUTOTUNE)
        data = (
            data.shuffle(640).map(parse, tf.data.AUTOTUNE).batch(BATCH).prefetch(tf.data.AUTOTUNE)
        )
        return lambda: sum(1 for _ in data)

    spec = {"image": kernels.FixedLenFeature([224, 224, 3], "uint8", decode="image")}
    spec["label"] = kernels.FixedLenFeature([], "int64")
    compare(
        "shuffled JPEG batches",
        IMAGES,
        lambda: sum(
            1 for _ in kernels.read_batches(folder / "photos@8", spec, batch_size=BATCH, shuffle=0)
        ),
        {"tf.data": with_tf(False), "tf.data, antialiased": with_tf(True)},
    )


def random_reads(folder):
    pq.write_table(table_of(20_000), folder / "rows.parquet")
    kernels.convert_tfrecord(folder / "rows.parquet", folder / "rows", format="tfrecord")
    for name in ("rows", "photos"):
        _random_reads(folder / name)


def _random_reads(path):
    """The package reads from a place only through its iterator, so this does what that does."""
    from tfrecord import example_pb2, reader
    from tfrecord.tools.tfrecord2idx import create_index

    create_index(str(path), f"{path}.idx")
    index = np.loadtxt(f"{path}.idx", np.int64).tolist()
    order = np.random.default_rng(0).permutation(len(index))[:2048].tolist()
    types = {"byte": "bytes_list", "float": "float_list", "int": "int64_list"}

    def theirs():
        with path.open("rb") as file:
            for number in order:
                start, size = index[number]
                file.seek(start + 12)
                example = example_pb2.Example.FromString(file.read(size - 16))
                reader.extract_feature_dict(example.features, None, types)

    data = kernels.Dataset(path, kernels.inspect_tfrecord(path).spec)
    batches = [order[at : at + BATCH] for at in range(0, len(order), BATCH)]
    for way, ours in {
        "by batch": lambda: sum(len(data.__getitems__(batch)) for batch in batches),
        "one by one": lambda: sum(len(data[number]) for number in order),
    }.items():
        compare(f"random {path.name}, {way}", len(order), ours, {"tfrecord": theirs})


def table_of(rows):
    rng = np.random.default_rng(0)
    makers = [
        lambda: rng.integers(5000, size=rows),
        lambda: rng.random(rows),
        lambda: np.char.add("company ", rng.integers(60, size=rows).astype(str)),
    ]
    return pa.table({f"trip_column_{n}": makers[n % 3]() for n in range(18)})


def tables(folder, rows=50_000):
    import tensorflow as tf

    pq.write_table(table_of(rows), path := folder / "table.parquet")
    train = tf.train
    features = {
        int: lambda value: train.Feature(int64_list=train.Int64List(value=[value])),
        float: lambda value: train.Feature(float_list=train.FloatList(value=[value])),
        str: lambda value: train.Feature(bytes_list=train.BytesList(value=[value.encode()])),
    }

    def loop():
        with tf.io.TFRecordWriter(str(folder / "theirs")) as writer:
            for row in pq.read_table(path).to_pylist():
                feature = {key: features[type(value)](value) for key, value in row.items()}
                writer.write(
                    train.Example(features=train.Features(feature=feature)).SerializeToString()
                )

    compare(
        "Parquet to TFRecord",
        rows,
        lambda: kernels.convert_tfrecord(path, folder / "ours.tfrecord"),
        {"tf.train.Example": loop},
    )


WORK = {
    "Parquet to TFRecord": "k.convert_tfrecord('t.parquet', 'out@4')",
    "CSV to TFRecord": "k.convert_tfrecord('t.csv', 'csv.tfrecord')",
    "to flat Parquet": "k.convert_tfrecord('out@4', 'flat.parquet', flatten=True)",
    "shuffled records": "all(k.read_tfrecord('out@4', shuffle=0))",
    "Dataset": "k.Dataset('out@4')",
}


def memory(folder, sizes=(400_000, 4_000_000)):
    peaks = {name: [] for name in WORK}
    for rows in sizes:
        table = pa.concat_tables([table_of(100_000)] * (rows // 100_000))
        pq.write_table(table, folder / "t.parquet")
        pyarrow.csv.write_csv(table, folder / "t.csv")
        for name, code in WORK.items():
            code = f"import opserve_kernels as k; {code}; print(open('/proc/self/status').read())"
            status = subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True)
            peaks[name].append(int(status.split("VmHWM:")[1].split()[0]) * 1024)
    print_table(
        [
            "work",
            *(f"peak MB at {rows:,} records" for rows in sizes),
            "bytes for each further record",
        ],
        [
            (name, low // 10**6, high // 10**6, (high - low) / (sizes[1] - sizes[0]))
            for name, (low, high) in peaks.items()
        ],
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (images, random_reads, tables, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    with tempfile.TemporaryDirectory() as name:
        write_photos(Path(name))
        print_table(["work", "opserve, records/s", "peer", "its records/s", "speed-up"])
        for part in parser.parse_args().parts:
            # Apart, as the tfrecord package and TensorFlow cannot share a process.
            process = multiprocessing.get_context("spawn").Process(
                target=parts[part], args=[Path(name)]
            )
            process.start()
            process.join()
