import hashlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import opserve
import opserve_kernels as kernels
from tests.references import assert_same
from tests.servers import Server

X = np.arange(64 * 9, dtype=np.float32).reshape(1, 9, 64) % 7
CAPACITY = 100_000


def weights(seed, outputs=32):
    return np.random.default_rng(seed).integers(5, size=(2, 64, outputs)).astype(np.float32)


def check(client, cached, **options):
    assert_same(client.conv(X, cached, **options), kernels.conv(X, cached.array, **options))


@pytest.fixture(scope="module")
def small():
    with Server(cache_bytes=CAPACITY) as running:
        yield running


def test_weights_cross_once_and_are_a_copy(server, client):
    cached = opserve.Cached(w := weights(0))
    expected = kernels.conv(X, w)
    w[:] = 0
    client.conv(X, cached)
    before = server.metric("opserve_received_bytes_total")
    assert_same(client.conv(X, cached), expected)
    assert server.metric("opserve_received_bytes_total") - before < X.nbytes + 1000


def test_a_miss_lists_every_digest_and_a_wrong_digest_is_refused(server):
    def tensor(raw, **data):
        return {"dtype": "uint8", "shape": [1], "sha256": hashlib.sha256(raw).hexdigest(), **data}

    def concat(*inputs):
        return server.http.post("/v1/concat", json={"inputs": inputs})

    miss = concat(tensor(b"a"), tensor(b"b"))
    assert (miss.status_code, miss.json()["missing"]) == (
        409,
        [tensor(r)["sha256"] for r in (b"a", b"b")],
    )
    assert concat(tensor(b"a", data=[98])).status_code == 422
    assert concat(tensor(b"a", data=[97])).status_code == 200
    assert concat(tensor(b"a") | {"dtype": "bytes"}).status_code == 422
    assert concat(tensor(b"a")).json()["output"]["data"] == [97]


def test_equal_bytes_are_packed_apart_for_each_reading(client):
    flat = np.arange(64 * 64, dtype=np.float32) % 11
    for _ in range(2):
        check(client, opserve.Cached(flat.reshape(1, 64, 64)))
        check(client, opserve.Cached(flat.reshape(2, 64, 32)))
        check(client, opserve.Cached(flat.reshape(2, 32, 64)), groups=2)
        check(client, opserve.Cached(flat.reshape(64, 64, 1)), filter_format="OIW")


def test_a_cache_smaller_than_one_request(small):
    with opserve.Client(small.url) as client:
        for _ in range(2):
            check(client, opserve.Cached(weights(1, outputs=400)))
            parts = [opserve.Cached(weights(seed)) for seed in range(9)]
            assert_same(client.concat(parts), np.concatenate(parts))
    assert small.metric("opserve_cache_bytes") <= CAPACITY


def test_concurrent_eviction(small):
    cached = [opserve.Cached(weights(seed)) for seed in range(12)]
    with opserve.Client(small.url) as client, ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda n: check(client, cached[n * n % 11]), range(200)))
    assert 0 < small.metric("opserve_cache_bytes") <= CAPACITY


def test_two_servers_taking_turns_and_a_restart(server, small):
    ports = itertools.cycle([server.port, small.port])

    class InTurn(httpx.HTTPTransport):
        def handle_request(self, request):
            request.url = request.url.copy_with(port=next(ports))
            return super().handle_request(request)

    with opserve.Client(server.url, transport=InTurn()) as client:
        for seed in (20, 20, 21, 20, 21):
            check(client, cached := opserve.Cached(weights(seed)))
    with opserve.Client(small.url) as client:
        check(client, cached)
        small.stop()
        small.start()
        check(client, cached)


def test_the_least_recently_used_tensor_goes_first():
    def is_kept(cached):
        form = {"dtype": "uint8", "shape": [len(cached.array)], "sha256": cached.sha256}
        fields = {"input": form, "shape": [-1]}
        return server.http.post("/v1/reshape?tensors=b64", json=fields).status_code == 200

    a, b, c = (opserve.Cached(np.full(400_000, value, np.uint8)) for value in range(3))
    with Server(cache_bytes=1_000_000) as server, opserve.Client(server.url) as client:
        for cached in (a, b, a, c):
            client.round(cached)
        assert [is_kept(cached) for cached in (a, b, c)] == [True, False, True]
