"""Files behind URLs, through fsspec. A read that fails or falls short is an `OSError`."""

import errno
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opserve_kernels.codegen.jit import no_fork
from opserve_kernels.records.files.file import DISK, File
from opserve_schema.errors import InvalidArgument

StorageOptions = Mapping[str, Any] | None
_URL = re.compile(r"[a-zA-Z][\w+.-]+(://|::)")
_REQUEST_BYTES = 1 << 23  # a bucket's latency then costs little, and several files may be open
_VERSIONS = ("ETag", "etag", "generation", "mtime", "LastModified", "Last-Modified", "created")


def place_of(name: str, options: StorageOptions) -> File:
    """The kind of place in which to look for that name."""
    is_url = _URL.match(name) and "://" in name
    return RemoteFile(name, name, options=dict(options or {})) if is_url else DISK


@dataclass(frozen=True)
class RemoteFile(File):
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @contextmanager
    def _store(self, url: str) -> Iterator[tuple[Any, str]]:
        """fsspec keeps a connection for each process. Its drivers raise errors of their own."""
        try:
            with no_fork:
                from fsspec.core import url_to_fs

                store, path = url_to_fs(url, **self.options)
        except (ImportError, ValueError, TypeError) as error:
            raise InvalidArgument(f"{_shown(url)}: {error}") from None
        try:
            yield store, path
        except Exception as error:
            kind = type(error) if type(error) in (FileNotFoundError, PermissionError) else OSError
            reason = f"{type(error).__name__}: {error}".replace(url, _shown(url))
            raise kind(errno.EIO, reason, _shown(url)) from error

    def _found(self, url: str, info: Mapping[str, Any]) -> "RemoteFile":
        version = str(next((info[key] for key in _VERSIONS if key in info), ""))
        is_folder = info["type"] == "directory"
        return RemoteFile(_shown(url), url, info["size"], version, is_folder, options=self.options)

    def at(self, name: str) -> File | None:
        with suppress(FileNotFoundError), self._store(name) as (store, path):
            store.invalidate_cache()  # files may have come since the last listing
            return self._found(name, store.info(path))
        return None

    def matching(self, pattern: str) -> list[File]:
        with suppress(FileNotFoundError), self._store(pattern) as (store, path):
            store.invalidate_cache()
            found = sorted(store.glob(path, detail=True).items())
            return [self._found(_url_of(store, pattern, at), info) for at, info in found]
        return []

    def open(self) -> Any:
        if self.size is not None:
            return io.BufferedReader(_Reader(self, self.size), _REQUEST_BYTES)
        with self._store(self.path) as (store, path):  # a web server that states no size
            return store.open(path, "rb", block_size=0)

    def read_ranges(self, starts: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        stops = [start + size for start, size in zip(starts, sizes, strict=True)]
        with self._store(self.path) as (store, path):
            pieces: list[bytes] = store.cat_ranges([path] * len(stops), list(starts), stops)
            for piece, size in zip(pieces, sizes, strict=True):
                if isinstance(piece, Exception):
                    raise piece
                if len(piece) != size:
                    raise EOFError(f"got {len(piece):,} bytes where {size:,} were asked for")
        return pieces

    def upload(self, local: Path) -> None:
        with self._store(self.path) as (store, path):
            store.put_file(str(local), path)


def _shown(url: str) -> str:
    """A password or a signature must not reach a log."""
    return re.sub(r"(?<=://)[^/@]*:[^/]*@|\?.*=.*", "", url)


def _url_of(store: Any, pattern: str, path: str) -> str:
    """A match, with what fsspec took off the pattern: a protocol, a host, an outer archive."""
    inner, chained, outer = pattern.partition("::")
    prefix = inner.rstrip("/").removesuffix(store._strip_protocol(inner).strip("/"))
    return prefix + path.lstrip("/") + chained + outer


class _Reader(io.RawIOBase):
    """Reads by ranges, up to the size that was listed, so that a cut reply is not an end."""

    def __init__(self, file: RemoteFile, size: int) -> None:
        self._file, self._size, self._position = file, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0)) or b""

    def readinto(self, buffer: Any) -> int:
        if size := max(min(len(buffer), self._size - self._position), 0):
            (buffer[:size],) = self._file.read_ranges([self._position], [size])
        self._position += size
        return size
