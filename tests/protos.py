"""tf.train.SequenceExample in pure-Python protobuf, and random records to try against it."""

import struct

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

_MESSAGES = {
    "BytesList": [("value", "BYTES", "REPEATED")],
    "FloatList": [("value", "FLOAT", "REPEATED")],
    "Int64List": [("value", "INT64", "REPEATED")],
    "Feature": [("bytes", "BytesList"), ("float32", "FloatList"), ("int64", "Int64List")],
    "FeatureList": [("steps", "Feature", "REPEATED")],
    "Features": [("map", "Features.MapEntry", "REPEATED")],
    "FeatureLists": [("map", "FeatureLists.MapEntry", "REPEATED")],
    "Record": [("features", "Features"), ("feature_lists", "FeatureLists")],
}


def _add_fields(message, fields):
    for number, (name, kind, *label) in enumerate(fields, 1):
        field = message.field.add(
            name=name, number=number, label=f"LABEL_{[*label, 'OPTIONAL'][0]}"
        )
        if kind.isupper():
            field.type = descriptor_pb2.FieldDescriptorProto.Type.Value(f"TYPE_{kind}")
        else:
            field.type, field.type_name = field.TYPE_MESSAGE, f".reference.{kind}"


def _record_class():
    file = descriptor_pb2.FileDescriptorProto(name="r.proto", package="reference", syntax="proto3")
    for name, fields in _MESSAGES.items():
        _add_fields(message := file.message_type.add(name=name), fields)
        if name == "Feature":
            message.oneof_decl.add(name="kind")
            for field in message.field:
                field.oneof_index = 0
        if name in ("Features", "FeatureLists"):
            entry = message.nested_type.add(name="MapEntry", options={"map_entry": True})
            _add_fields(entry, [("key", "STRING"), ("value", name.removesuffix("s"))])
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("reference.Record"))


Record = _record_class()


def decode(record):
    """The record as `decode_examples` should give it, or None if protobuf refuses it."""

    def plain(feature):
        kind = feature.WhichOneof("kind")
        return {kind: list(getattr(feature, kind).value)} if kind else {}

    try:
        message = Record.FromString(record)
    except (DecodeError, UnicodeDecodeError):
        return None
    row = {"features": {key: plain(value) for key, value in sorted(message.features.map.items())}}
    if lists := sorted(message.feature_lists.map.items()):
        row["feature_lists"] = {key: list(map(plain, value.steps)) for key, value in lists}
    return row


def varint(value, padding=0):
    value &= 2**64 - 1
    digits = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    digits = (digits + [0] * padding)[:10]
    return bytes([digit | 0x80 for digit in digits[:-1]] + digits[-1:])


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


class OddRecords:
    """Valid records as no usual writer makes them, from a `random.Random`."""

    KEYS = ("", "a", "b", "label", "é", "eight888", "a/long/key/of/many/words", "k" * 130)

    def __init__(self, random):
        self.random = random

    def record(self):
        def entries(value):
            return lambda: self._message((1, lambda: self._entry(value)), most=5)

        steps = entries(lambda: self._message((1, self._feature), most=3))
        return self._message((1, entries(self._feature)), (2, steps), most=3)

    def mutated(self, record=None):
        data, random = bytearray(record or self.record()), self.random
        for _ in range(random.randint(1, 3)):
            at = random.randint(0, len(data))
            data[at : at + random.choice([0, 1, 1, 1, 2, 999])] = random.choice(
                [
                    b"",
                    random.randbytes(1),
                    bytes([random.choice(b"\0\x08\n\x0b\x0c\x12\x1a\x80\xff")]),
                ]
            )
        return bytes(data)

    def _message(self, *kinds, most):
        parts = []
        for _ in range(self.random.choice([0, 1, 1, 1, 1, 2, most])):
            number, make = self.random.choice(kinds)
            payload = make()
            length = varint(len(payload), self.random.random() < 0.05)
            parts += [self._unknown(), varint(number << 3 | 2), length, payload]
        return b"".join(parts) + self._unknown()

    def _entry(self, value):
        parts = [field(1, self.random.choice(self.KEYS).encode()), field(2, value())]
        if self.random.random() < 0.3:
            parts += [field(1, b"other"), field(2, value()), self._unknown()]
            parts = self.random.sample(parts, self.random.randint(0, 5))
        return b"".join(parts)

    def _feature(self):
        strings = lambda: self._message((1, lambda: self.random.randbytes(self._size())), most=3)  # noqa: E731
        floats = lambda: self._numbers(b"\x0d", lambda: struct.pack("<f", self.random.gauss()))  # noqa: E731
        return self._message(
            (1, strings), (2, floats), (3, lambda: self._numbers(b"\x08", self._integer)), most=3
        )

    def _numbers(self, unpacked_tag, number):
        def run():
            values = [number() for _ in range(self._size())]
            if self.random.random() < 0.8:
                return field(1, b"".join(values))
            return b"".join(unpacked_tag + value for value in values)

        return b"".join(run() + self._unknown() for _ in range(self.random.choice([0, 1, 1, 1, 2])))

    def _integer(self):
        bits = self.random.choice([3, 7, 14, 40, 64])
        return varint(self.random.getrandbits(bits), self.random.random() < 0.1)

    def _size(self):
        return self.random.choice([0, 1, 1, 1, 2, 5, 40])

    def _unknown(self):
        choices = [b"\x28\x96\x01", b"\x21" + bytes(8), b"\x3a\x02hi", b"\x25abcd", b"\x10\x01"]
        choices += [b"\x33\x3b\x0a\x00\x3c\x34", b"\xc0\x3e\x00"]
        return self.random.choice(choices) if self.random.random() < 0.08 else b""
