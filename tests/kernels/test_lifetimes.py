"""Forks, late threads, pickles, and the cache of compiled kernels."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import opserve_kernels as kernels
from tests.references import assert_same
from tests.servers import python

CHECKSUM = (
    "from opserve_kernels.records.tfrecord.frames import checksum; print(checksum(b'a').hex())"
)


def test_a_fork_while_another_thread_loads_a_kernel():
    code = """
import os, signal, threading, time, numpy as np, opserve_kernels as kernels
threading.Thread(target=kernels.decode_examples, args=[[b""]]).start()
time.sleep(0.03)
if not (child := os.fork()):
    signal.alarm(100)
    os._exit(int(kernels.pool(np.full((1, 2, 1), 7.0), "max").item()))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert python({}, "-c", code) == "7\n"


@pytest.mark.parametrize("early", ["", "import opserve_kernels"])
def test_a_thread_that_outlives_the_main_one(early):
    code = f"""
import threading, numpy as np
{early}
def late():
    threading.main_thread().join()
    import opserve_kernels as kernels
    print(kernels.conv(np.ones((1, 999, 99), "f4"), np.ones((9, 99, 99), "f4")).max())
threading.Thread(target=late).start()
"""
    assert python({}, "-c", code) == "891.0\n"


def test_ops_layers_tensors_specs_and_errors_pickle(rng):
    def copied(value):
        return pickle.loads(pickle.dumps(value))

    x, w = rng.random((1, 9, 4)), kernels.Cached(rng.random((3, 4, 5)))
    options = {"bias": np.ones(5), "padding": "SAME", "activation": "relu"}
    expected, layer = kernels.conv(x, w, **options), kernels.prepare_conv(w, **options)
    assert_same(copied(kernels.conv)(x, copied(w), **options), expected)
    assert_same(layer(x), expected)
    assert_same(copied(layer)(x), expected)
    assert copied(kernels.FixedLenFeature([2], np.dtype(">i2"), decode="raw")).byte_order == "big"
    assert str(copied(kernels.InvalidArgument("why", "where"))) == "where: why"


@pytest.mark.parametrize(("pattern", "is_stamped"), [("*.nbc", 1), ("*.nbi", 1), ("*.nbc", 0)])
def test_a_damaged_kernel_cache_is_compiled_again(tmp_path, pattern, is_stamped):
    env = {"NUMBA_CACHE_DIR": str(tmp_path)}
    expected = python(env, "-c", CHECKSUM)
    (file,) = tmp_path.rglob(pattern)
    if not is_stamped:
        next(tmp_path.rglob("*.sha256")).unlink()
    file.write_bytes(file.read_bytes()[:300])
    assert python(env, "-c", CHECKSUM) == expected
    assert file.stat().st_size > 300


def test_the_cache_goes_by_the_sources_as_they_were_imported_and_by_their_place(tmp_path):
    copy = shutil.copytree(Path(kernels.__file__).parent, tmp_path / "opserve_kernels")
    code = "from opserve_kernels.codegen import jit; {}; print(jit.cache_folder())"
    env = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    installed = python(env, "-c", code.format("pass"))
    env["PYTHONPATH"] = str(tmp_path)
    moved = python(env, "-c", code.format("pass"))
    upgrade = f"open({str(copy / '__init__.py')!r}, 'a').write('#')"
    assert installed != moved == python(env, "-c", code.format(upgrade))
    assert python(env, "-c", code.format("pass")) != moved


def test_a_generic_cpu():
    code = "import numpy as np, opserve_kernels as k\n"
    code += "print(k.conv(np.ones((1, 1, 8), 'f4'), np.ones((1, 2, 8), 'f4'), groups=4).sum())"
    assert python({"NUMBA_CPU_NAME": "generic"}, "-c", code) == "16.0\n"
