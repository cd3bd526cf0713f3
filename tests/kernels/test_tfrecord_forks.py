"""A fork while another thread is importing pyarrow, which is loaded at its first use."""

import pytest

from tests.record_files import framed, snappy
from tests.servers import python

FORK_INSIDE_THE_IMPORT = """
import os, signal, sys, threading, time, opserve_kernels as kernels
importing = threading.Event()
def pause(event, arguments):
    if event == "import" and arguments[0] == "pyarrow.lib" and not importing.is_set():
        importing.set()
        time.sleep(0.5)
sys.addaudithook(pause)
def convert(name):
    return kernels.convert_tfrecord(sys.argv[1], sys.argv[1] + name + sys.argv[2]).records
threading.Thread(target=convert, args=["parent"]).start()
assert importing.wait(100)
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(convert("child"))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.parametrize(("pack", "suffix"), [(bytes, ".parquet"), (snappy, ".records")])
def test_the_child_converts_too(tmp_path, pack, suffix):
    record = b"\n\x0c\n\n\n\x01a\x12\x05\x1a\x03\n\x01\x07"
    (path := tmp_path / "data").write_bytes(pack(framed([record] * 3)))
    assert python({}, "-c", FORK_INSIDE_THE_IMPORT, path, suffix) == "3\n"
