"""The one native loop, which runs a plan's instructions without the GIL."""

from opserve_kernels.codegen import atomic, threads
from opserve_kernels.codegen.jit import Ints, helper, kernel
from opserve_kernels.codegen.routine import WORD

HOST = 0
"""In place of a routine's address: this instruction is Python's."""
NO_SLOT = -1
# CPython's tuple keeps its items after its header, and NumPy's array its address after object's.
_FIRST_ITEM, _DATA = tuple.__basicsize__, object.__basicsize__

# The fields of an instruction.
_FIELDS = 6
_ROUTINE, _FIRST_TASK, _END_TASK, _TEAM, _FIRST_WORD, _END_WORD = range(_FIELDS)
# The fields of a program's header.
_HEADER_SIZE = 3
_BOARD, _OFFER, _IS_SHARED = range(_HEADER_SIZE)


@helper
def _address(arrays: int, slot: int) -> int:
    """Where the array at `slot` of the tuple at `arrays` keeps its data."""
    address: int = atomic.load(atomic.load(arrays + _FIRST_ITEM + slot * WORD) + _DATA)
    return address


@kernel()
def execute(code: Ints, words: Ints, arrays: int, stopped: Ints, at: int, end: int) -> int:
    """Runs from `at`, until `end`, an instruction of Python's, or a nonzero `stopped`.

    Gives the instruction that it did not run, or the complement of one that raised.

    `words` holds pairs: a slot, and what to add to that array's address. `arrays` is the `id` of a
    tuple of arrays. The first is the arena, which starts with room for one job and one offer.
    """
    board, job = code[_BOARD], _address(arrays, 0)
    threads.count_run(board, code[_IS_SHARED] > 0, 1)
    while at < end and not atomic.load(stopped.ctypes.data):
        instruction = code[_HEADER_SIZE + at * _FIELDS :]
        routine, first = instruction[_ROUTINE], instruction[_FIRST_WORD]
        if routine == HOST:
            break
        for index in range(first, instruction[_END_WORD]):
            slot, value = words[2 * index], words[2 * index + 1]
            base = 0 if slot == NO_SLOT else _address(arrays, slot)
            atomic.store(job + (index - first) * WORD, base + value)
        tasks = range(instruction[_FIRST_TASK], instruction[_END_TASK])
        if threads.share(board, job + code[_OFFER], routine, job, tasks, instruction[_TEAM]):
            at = ~at
            break
        at += 1
    threads.count_run(board, code[_IS_SHARED] > 0, -1)
    return at
