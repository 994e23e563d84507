"""The descriptors through which one request reaches its file."""

import contextlib
import ctypes
import errno
import fcntl
import functools
import mmap
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from opkiln import _native

Target = str | bytes | os.PathLike[str] | os.PathLike[bytes] | int  # A name, or a descriptor.

_NO_DESCRIPTOR = -1
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_libc = ctypes.CDLL(None, use_errno=True)
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


@functools.cache
def _sector_bytes(device: int) -> int:
    """A page is safe for a file system that has no one drive, such as btrfs or NFS."""
    drive = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}")
    for folder in (drive, drive / ".."):  # A partition has no queue of its own.
        with contextlib.suppress(OSError, ValueError):
            return min(int((folder / "queue/logical_block_size").read_text()), mmap.PAGESIZE)
    return mmap.PAGESIZE


def _path_of(descriptor: int) -> str:
    """Opening it gives the same file with flags of its own, even if its name is gone."""
    return f"/proc/self/fd/{descriptor}"


def _name_of(target: Target) -> str | bytes:
    if not isinstance(target, int):
        return os.fspath(target)
    try:
        return os.readlink(_path_of(target))
    except OSError:
        return f"descriptor {target}"


class OpenFile:
    """Every OSError from it has the file's name. A caller's descriptor is left as it was."""

    def __init__(self, target: Target, *, writes: bool) -> None:
        self.name = _name_of(target)
        self.grows_to: int | None = None
        self._descriptors: list[int] = []
        try:
            with self._naming_errors():
                self.native = self._open_both(target, os.O_WRONLY if writes else os.O_RDONLY)
        except BaseException:
            self.close()
            raise

    def _open(self, path: str | bytes, flags: int) -> int:
        # Or a pipe would block until somebody opened its other end.
        self._descriptors.append(descriptor := os.open(path, flags | os.O_NONBLOCK, 0o600))
        os.set_blocking(descriptor, True)
        return descriptor

    def _open_both(self, target: Target, flags: int) -> _native.File:
        if isinstance(target, int):
            given = fcntl.fcntl(target, fcntl.F_GETFL)
            if given & os.O_ACCMODE not in (flags, os.O_RDWR):
                raise OSError(errno.EBADF, "The descriptor is not open for that")
            flags |= given & os.O_SYNC
            buffered = self._open(_path_of(target), flags)
        else:
            buffered = self._open(self.name, flags | (os.O_CREAT if flags == os.O_WRONLY else 0))

        status = os.fstat(buffered)
        if stat.S_ISDIR(status.st_mode) or stat.S_ISFIFO(status.st_mode):
            code = errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.ESPIPE
            raise OSError(code, os.strerror(code))
        try:
            direct = self._open(_path_of(buffered), flags | os.O_DIRECT)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EACCES, errno.ENOENT):
                raise
            direct = _NO_DESCRIPTOR
        self.is_direct = direct != _NO_DESCRIPTOR
        alignment = _sector_bytes(status.st_rdev or status.st_dev)
        return _native.File(buffered, direct, alignment, status.st_dev, status.st_ino)

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.name) from None

    def error(self, code: int) -> OSError:
        text = "The file ended during the read" if code == errno.ENODATA else os.strerror(code)
        return OSError(code, text, self.name)

    def size(self) -> int | None:
        """Returns None for a device."""
        with self._naming_errors():
            status = os.fstat(self._descriptors[0])
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def check_size(self, needed: int, *, is_exact: bool) -> None:
        size = self.size()
        if size is not None and (size < needed or (is_exact and size > needed)):
            code = errno.ENODATA if size < needed else errno.EINVAL
            raise OSError(
                code, f"The read ends at byte {needed}, and the file at {size}", self.name
            )

    def reserve(self, offset: int, size: int) -> None:
        """Makes room for a write that extends the file.

        A full disk then shows before anything is written. And ext4 would take direct writes past
        the end one at a time. The last byte is left out, so that a file which is never finished
        is too short to be read.
        """
        if size == 0 or (length := self.size()) is None or offset + size <= length:
            return
        self.grows_to = offset + size
        # posix_fallocate would write zeros where the file system has no such call.
        failed = _libc.fallocate(self._descriptors[0], 0, offset, size - 1)
        if failed and (code := ctypes.get_errno()) in _NO_ROOM:
            raise self.error(code)

    def read(self, offset: int, size: int) -> bytes:
        """Reads by another way than the engine's, to check it."""
        with self._naming_errors(), open(_path_of(self._descriptors[0]), "rb") as file:
            file.seek(offset)
            return file.read(size)

    def close(self) -> None:
        """NFS may report a failed write only now."""
        with self._naming_errors(), contextlib.ExitStack() as closing:
            while self._descriptors:
                closing.callback(os.close, self._descriptors.pop())
