"""Files of Examples among which a few records are something else."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from opserve_kernels.records.examples.keys import KeyTable
from opserve_kernels.records.examples.scan import Columns, Records
from opserve_kernels.records.tfrecord.read import RecordFiles
from opserve_schema import budget
from opserve_schema.errors import DataLoss, brief

MOST_MALFORMED = 100  # with more, it is no file of Examples, and the search would be slow


class SievedFiles(RecordFiles):
    """Leaves out the first malformed records, and names them in `damage`."""

    def __iter__(self) -> Iterator[Records]:
        table, first = KeyTable(is_open=True), 0
        left_out: list[int] = []
        for block in super().__iter__():
            found = list(islice(_malformed(block, table), MOST_MALFORMED - len(left_out)))
            left_out += [first + index for index in found]
            first += len(block)
            if len(found) < len(block):
                yield block[np.delete(np.arange(len(block)), found)] if found else block
        if left_out:
            self.damage.append(f"malformed records are left out: {brief(left_out)}")


def _malformed(block: Records, table: KeyTable) -> Iterator[int]:
    """Their indices, found by halving."""
    try:
        with budget.scratch():
            Columns(block, table)
    except DataLoss:
        if half := len(block) // 2:
            yield from _malformed(block[:half], table)
            yield from (half + index for index in _malformed(block[half:], table))
        else:
            yield 0
