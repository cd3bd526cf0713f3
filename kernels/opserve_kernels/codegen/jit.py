"""Numba, set up once: the CPU's vector registers, compile options and the cache on disk.

A kernel's annotations are its Numba signature. It compiles for those types alone, on first use
or in `warm_up`, so no odd array can start a compilation later.
"""

import contextlib
import hashlib
import inspect
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import (
    Annotated,
    Any,
    Generic,
    NamedTuple,
    ParamSpec,
    TypeVar,
    cast,
    get_args,
    get_type_hints,
)

import numba
import numpy as np
import numpy.ma  # else Numba imports it at the first call, where a fork could catch its lock
import numpy.typing as npt
from filelock import FileLock
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from opserve_schema.ops import functions
from opserve_schema.tensors.dtypes import Array, DType

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
FLOAT_DTYPES = (FLOAT32, FLOAT64)


class Vectors(NamedTuple):
    """A CPU's vector registers."""

    name: str
    bytes: int
    registers: int
    masked_loads: bool
    masked_stores: bool  # AVX2 has them, but they are microcoded on AMD

    def lanes(self, dtype: DType) -> int:
        return self.bytes // dtype.itemsize


# NUMBA_CPU_FEATURES selects a narrower tile, which is how tests and benchmarks reach each one.
_FEATURES = numba.config.CPU_FEATURES  # which NUMBA_CPU_NAME=generic sets to none at all
if _FEATURES is None:
    _FEATURES = get_host_cpu_features()


def cpu_has(feature: str) -> bool:
    return f"+{feature}" in _FEATURES.split(",")


_BY_FEATURE = {
    "avx512f": Vectors("avx512", 64, 32, masked_loads=True, masked_stores=True),
    "avx2": Vectors("avx2", 32, 16, masked_loads=True, masked_stores=False),
    "neon": Vectors("neon", 16, 32, masked_loads=False, masked_stores=False),
}
VECTORS = next(
    (vectors for feature, vectors in _BY_FEATURE.items() if cpu_has(feature)),
    Vectors("128-bit", 16, 16, masked_loads=False, masked_stores=False),
)


class ArrayOf(NamedTuple):
    """Annotates a contiguous 1-D array. Without a dtype, it has the kernel's float dtype."""

    dtype: npt.DTypeLike | None = None
    writable: bool = False


Float32sOut = Annotated[Array, ArrayOf(np.float32, writable=True)]
Ints = Annotated[Array, ArrayOf(np.int64)]
IntsOut = Annotated[Array, ArrayOf(np.int64, writable=True)]
Bytes = Annotated[Array, ArrayOf(np.uint8)]
BytesOut = Annotated[Array, ArrayOf(np.uint8, writable=True)]

wide: Callable[[Any], int] = cast(Any, np.int64)
"""In a kernel, makes any integer an int64, so that a helper is compiled only once."""

# Kernels allocate nothing, so they need not count references, which slowed the scanner.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
NATIVE_ONLY = {"no_cpython_wrapper": True}


def hold_at_fork(lock: "threading.RLock") -> None:
    """Makes a fork wait for `lock`. Else a child might inherit it, held by nobody."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )


no_fork = threading.RLock()  # held around the compiler and imports, which have locks of their own
hold_at_fork(no_fork)


class Compilable:
    """A function, and its machine code for each float dtype that it takes, if it takes any."""

    def __init__(self, function: Callable[..., Any], dtypes: tuple[DType, ...]) -> None:
        self.function = function
        self.dtypes: tuple[DType | None, ...] = dtypes or (None,)
        self.compiled: dict[DType | None, Any] = {}
        COMPILABLES.append(self)

    def signature(self, dtype: DType | None) -> tuple[Any, dict[str, Any]]:
        """Numba's signature and options."""
        raise NotImplementedError

    def compile(self, dtype: DType | None) -> Any:
        with no_fork:
            if dtype not in self.compiled:
                signature, options = self.signature(dtype)
                with _caching(self.name(dtype)) as cache:
                    jit = numba.njit([signature], cache=cache, **_OPTIONS, **options)
                    self.compiled[dtype] = jit(self.function)
        return self.compiled[dtype]

    def name(self, dtype: DType | None) -> str:
        return f"{self.function.__module__}.{self.function.__name__}-{dtype}"


COMPILABLES: list[Compilable] = []


class Kernel(Compilable, Generic[Arguments, Result]):
    """A compiled function to call from Python."""

    def __init__(self, function: Callable[Arguments, Result], nogil: bool) -> None:
        super().__init__(function, ())
        self._nogil = nogil

    def signature(self, dtype: DType | None) -> tuple[Any, dict[str, Any]]:
        parameters = inspect.signature(self.function).parameters.values()
        return tuple(numba_type(each.annotation) for each in parameters), {"nogil": self._nogil}

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result: Result = (self.compiled.get(None) or self.compile(None))(*args, **kwargs)
        return result


def kernel(
    nogil: bool = True,
) -> Callable[[Callable[Arguments, Result]], Kernel[Arguments, Result]]:
    return lambda function: Kernel(function, nogil)


def helper(function: Function) -> Function:
    """A function that kernels inline."""
    return cast(Function, numba.njit(forceinline=True, **_OPTIONS, **NATIVE_ONLY)(function))


def pasted(function: Function) -> Function:
    """A function whose text goes into its callers, so that it may return a part of an array."""
    return cast(Function, numba.njit(inline="always", **_OPTIONS, **NATIVE_ONLY)(function))


def outlined(function: Function) -> Function:
    """A function that kernels call, for paths too long or rare to inline."""
    return cast(Function, numba.njit(**_OPTIONS, **NATIVE_ONLY)(function))


def primitive(signature: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes `emit(context, builder, *arguments)`, which writes LLVM code, callable from kernels."""

    def declare(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            return emit(context, builder, *cgutils.unpack_tuple(builder, arguments[0]))

        packed = signature.return_type(numba.types.StarArgTuple.from_types(signature.args))
        return intrinsic(lambda typing_context, *kinds: (packed, generate))

    return declare


def array_over(context: Any, builder: Any, pointer: Any, size: Any, element: Any) -> Any:
    """In a primitive, a 1-D array that does not own its memory."""
    array = context.make_array(element[::1])(context, builder)
    step = cgutils.intp_t(element.bitwidth // 8)
    context.populate_array(
        array, data=pointer, shape=[size], strides=[step], itemsize=step, meminfo=None
    )
    return array._getvalue()


def row_type(fields: type) -> DType:
    """Turns a class of annotations into the dtype of a table's rows.

    A field is `int`, a NumPy type, or `Annotated[Any, int, length]`.
    """
    hints = get_type_hints(fields, include_extras=True).items()
    return np.dtype([(name, *(get_args(hint)[1:] or [hint])) for name, hint in hints])


def numba_type(annotation: Any, dtype: DType | None = None) -> Any:
    if annotation in (int, bool, float):
        return numba.from_dtype(np.dtype(annotation))
    array = get_args(annotation)[1]
    element = numba.from_dtype(np.dtype(dtype if array.dtype is None else array.dtype))
    return numba.types.Array(element, 1, "C", readonly=not array.writable)


def _fingerprint() -> str:
    """All that compiled code depends on. Numba misses a change to a callee in another file."""
    target = (sys.version, numba.__version__, numba.config.CPU_NAME, _FEATURES)
    digest = hashlib.sha256(repr((target, numba.config.BOUNDSCHECK)).encode())
    # Formulas are compiled in, and they live with the ops' descriptions.
    for source in [*sorted(Path(__file__).parents[1].rglob("*.py")), Path(functions.__file__)]:
        # Numba's own cache goes by these two, so a copy or a new install finds nothing in it.
        digest.update(repr((source, source.stat().st_mtime)).encode() + source.read_bytes())
    return digest.hexdigest()[:16]


_FINGERPRINT = _fingerprint()  # now, as an upgrade may replace the files under a running process


def cache_folder() -> Path | None:
    """Where compiled kernels are kept, or None if that cannot be written."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    folder = Path(os.environ.get("NUMBA_CACHE_DIR") or home, "opserve", _FINGERPRINT)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None


@contextlib.contextmanager
def _caching(name: str) -> Iterator[bool]:
    """Points Numba at a kernel's own folder for a moment, and tells whether there is one.

    Numba trusts what it finds, so the folder is emptied unless it has the checksum that it had.
    """
    if not (root := cache_folder()):
        yield False
        return
    folder, stamp = root / name, root / f"{name}.sha256"
    with FileLock(root / f"{name}.lock"):  # waits for a process that is compiling it already
        with contextlib.suppress(OSError):
            if not stamp.exists() or stamp.read_bytes() != _checksum(folder):
                shutil.rmtree(folder)
        users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            yield True
        finally:
            numba.config.CACHE_DIR = users_folder
        with contextlib.suppress(OSError):
            stamp.write_bytes(_checksum(folder))


def _checksum(folder: Path) -> bytes:
    files = sorted(folder.rglob("*.nb?"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).digest()
