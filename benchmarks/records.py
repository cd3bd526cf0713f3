"""Parsing against TensorFlow, on one core: python -m benchmarks.records."""

import functools
import os
import tempfile

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"

import numpy as np
import tensorflow as tf

import opserve_kernels as kernels
from benchmarks.timing import print_row, print_table, race

rng = np.random.default_rng(0)
Fixed = tf.io.FixedLenFeature
COPIES = 8  # of the records, in a file


def encode(count, make, section="features"):
    return kernels.encode_examples([{section: make()} for _ in range(count)])


def numbers():
    """20 integers and 20 floats, in one order."""
    records = encode(
        8192,
        lambda: {f"f{n}": rng.random() if n % 2 else int(rng.integers(1000)) for n in range(40)},
    )
    return records, {f"f{n}": Fixed([], tf.float32 if n % 2 else tf.int64) for n in range(40)}, {}


def mixed_scalars():
    """16 integers, 16 floats and 8 strings, in another order in each record, as in real files."""
    values = {f"count_{n}": lambda n=n: int(rng.integers(4 << n)) for n in range(16)}
    values |= {f"measure_{n}": rng.random for n in range(16)}
    values |= {f"category_{n}": lambda: f"value {rng.integers(1000)}" for n in range(8)}
    # Each entry follows the two bytes that open an Example of one feature.
    entries = [[r[2:] for r in encode(8192, lambda k=k, v=v: {k: v()})] for k, v in values.items()]
    bodies = (b"".join(row[n] for n in rng.permutation(40)) for row in zip(*entries, strict=True))
    records = [bytes([10, len(body) & 127 | 128, len(body) >> 7]) + body for body in bodies]
    dtypes = {"count": tf.int64, "measure": tf.float32, "category": tf.string}
    return records, {key: Fixed([], dtypes[key.split("_")[0]]) for key in values}, {}


def images():
    records = encode(512, lambda: {"image": rng.bytes(50_000), "label": 3})
    return records, {"image": Fixed([], tf.string), "label": Fixed([], tf.int64)}, {}


def long_lists():
    records = encode(1024, lambda: {"ids": rng.integers(30_000, size=512), "x": rng.random(512)})
    return records, {"ids": Fixed([512], tf.int64), "x": Fixed([512], tf.float32)}, {}


def sequences():
    records = encode(
        1024,
        lambda: {"ids": rng.integers(999, size=50).tolist(), "x": rng.random((50, 8))},
        "feature_lists",
    )
    steps = tf.io.FixedLenSequenceFeature
    return records, {}, {"ids": steps([], tf.int64), "x": steps([8], tf.float32)}


def measure(name, records, features, lists):
    """TensorFlow gets a ready tensor and keeps its results as tensors, which favours it."""
    tensor = tf.constant(records)
    theirs = tf.function(
        lambda r: (
            tf.io.parse_sequence_example(r, {}, lists)[1]
            if lists
            else tf.io.parse_example(r, features)
        )
    )
    spec = kernels.Spec(features=features, feature_lists=lists)
    batch = kernels.parse_examples(records, spec)
    for key, expected in theirs(tensor).items():
        np.testing.assert_array_equal(
            batch.feature_lists[key].values if lists else batch.features[key], expected
        )
    own = {key: kernels.FixedLenFeature(*each) for key, each in features.items()}
    times = race(
        {
            "ours": lambda: kernels.parse_examples(records, own, lists),
            "theirs": lambda: theirs(tensor),
        },
        seconds=0.1,
    )
    report(name, len(records), times)


def measure_file(name, records, features, _, batch_size=256):
    """From a file in the page cache, with both CRCs checked on both sides."""
    with tempfile.NamedTemporaryFile(suffix=".tfrecord") as file:
        kernels.write_tfrecord(file.name, records * COPIES)
        batches = tf.data.TFRecordDataset(file.name, buffer_size=1 << 20).batch(batch_size)
        theirs = batches.map(lambda batch: tf.io.parse_example(batch, features))
        ours = functools.partial(kernels.read_batches, file.name, features, batch_size=batch_size)
        for found, expected in zip(ours(), theirs, strict=True):
            for key in features:
                np.testing.assert_array_equal(found.features[key], expected[key])
        calls = {"theirs": lambda: sum(1 for _ in theirs), "ours": lambda: sum(1 for _ in ours())}
        report(f"{name}, from a file", COPIES * len(records), race(calls, rounds=3))


def report(name, count, times):
    theirs, ours = 1000 * times["theirs"], 1000 * times["ours"]
    print_row(name, count, theirs, ours, theirs / ours)


if __name__ == "__main__":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    print_table(["records", "count", "TensorFlow ms", "opserve ms", "speed-up"])
    for case in (numbers, mixed_scalars, images, long_lists, sequences):
        measure(case.__name__.replace("_", " "), *case())
    for case in (numbers, mixed_scalars):
        measure_file(case.__name__.replace("_", " "), *case())
