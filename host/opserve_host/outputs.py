"""Output files, which are compressed as their name says and appear only once they are whole."""

import io
import os
import secrets
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, cast

from opserve_schema.errors import InvalidArgument
from opserve_schema.records.tfrecord import COMPRESSION_BY_SUFFIX, WINDOW_BITS, Format, PathLike

_UNWRITABLE = (
    ".7z", ".br", ".bz2", ".deflate", ".lz4", ".lzma", ".snappy", ".tgz", ".xz", ".z", ".zip",
    ".zst", ".zstd",
)  # fmt: skip


def compression_for(path: PathLike, format: Format | None = None) -> str:
    """Parquet compresses inside the file, whatever its name."""
    suffix = "" if format == "parquet" else Path(path).suffix.lower()
    if suffix in _UNWRITABLE:
        raise InvalidArgument(f"{suffix} cannot be written; use .gz, or no compression", "output")
    return COMPRESSION_BY_SUFFIX.get(suffix, "none")


def refuse_inputs(outputs: Iterable[PathLike], inputs: Iterable[PathLike]) -> None:
    def identity(path: PathLike) -> tuple[int, int] | None:
        file = Path(path).expanduser()
        return (file.stat().st_dev, file.stat().st_ino) if file.is_file() else None

    existing = {key: path for path in outputs if (key := identity(path))}
    for key in existing.keys() & map(identity, inputs) if existing else ():
        raise InvalidArgument(f"{os.fspath(existing[key])!r} is also an input", "output")


@contextmanager
def finished_file(
    path: PathLike, compression: str = "none", inputs: Iterable[PathLike] = ()
) -> Iterator[IO[bytes]]:
    """A file that gets its name only on success, since a cut Arrow stream looks whole."""
    target = Path(path).expanduser()
    refuse_inputs([path], inputs)
    is_device = target.exists() and not target.is_file()  # or a pipe, which must not be replaced
    with target.open("wb") if is_device else _replacing(target.resolve(), path) as file:
        if compression == "none":
            yield file
        else:
            yield cast(IO[bytes], deflating := _Deflating(file, WINDOW_BITS[compression]))
            deflating.finish()


@contextmanager
def _replacing(target: Path, given: PathLike) -> Iterator[IO[bytes]]:
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        nameless = _nameless_file(target.parent)
        with nameless or partial.open("xb") as file:
            if target.exists():
                _copy_permissions(target, _link_of(file) if nameless else partial)
            yield file
            if nameless:  # with a folder's descriptor, Python follows the link
                os.link(_link_of(file), partial, src_dir_fd=file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.filename == str(partial):
            error.filename = os.fspath(given)
        raise
    finally:
        partial.unlink(missing_ok=True)


def _nameless_file(folder: Path) -> IO[bytes] | None:
    """Linux has files that vanish with their process, even if that is killed."""
    with suppress(AttributeError, OSError):
        file = os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
        if _link_of(file).exists():
            return file
        file.close()
    return None


def _link_of(file: IO[bytes]) -> Path:
    return Path("/proc/self/fd", str(file.fileno()))


def _copy_permissions(old: Path, new: Path) -> None:
    with suppress(AttributeError, OSError):  # only root can give a file away
        os.chown(new, -1, old.stat().st_gid)
        os.chown(new, old.stat().st_uid, -1)
    shutil.copymode(old, new)


class _Deflating(io.RawIOBase):
    """Compresses what is written. It can seek only to its start, to begin again."""

    def __init__(self, file: IO[bytes], window_bits: int) -> None:
        self._file, self._fresh = file, zlib.compressobj(wbits=window_bits)
        self._deflater = self._fresh.copy()

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._file.seekable()

    def write(self, data: Any) -> int:
        self._file.write(self._deflater.compress(data))
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (offset, whence) != (0, os.SEEK_SET):
            raise io.UnsupportedOperation("a compressed file can only be started over")
        self._deflater = self._fresh.copy()
        return self._file.seek(0)

    def truncate(self, size: int | None = None) -> int:
        return self._file.truncate(size)

    def finish(self) -> None:
        self._file.write(self._deflater.flush())
