"""Opens a request's file twice: buffered, and with O_DIRECT where the file system allows it."""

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
    """Returns the alignment that direct I/O needs on the device.

    A file system with no single drive, such as btrfs or NFS, gets the page size, which is safe.
    """
    drive = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}")
    for folder in (drive, drive / ".."):  # A partition has no queue of its own.
        with contextlib.suppress(OSError, ValueError):
            return min(int((folder / "queue/logical_block_size").read_text()), mmap.PAGESIZE)
    return mmap.PAGESIZE


def _path_of(descriptor: int) -> str:
    """Returns a path that reopens the descriptor's file with new flags, even if it was unlinked."""
    return f"/proc/self/fd/{descriptor}"


def _name_of(target: Target) -> str | bytes:
    if not isinstance(target, int):
        return os.fspath(target)
    try:
        return os.readlink(_path_of(target))
    except OSError:
        return f"descriptor {target}"


class OpenFile:
    """One request's file. Every OSError names the file, and a caller's descriptor is untouched."""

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
        # Without O_NONBLOCK, opening a pipe would block until its other end was opened.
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
        """Returns the file's length, or None if it is not a regular file."""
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
        """Preallocates space for a write that extends the file.

        A full disk then fails before anything is written, and ext4 does not serialize the direct
        writes, as it does those past the end of a file. The last byte is not preallocated, so a
        file whose write never finishes is too short to be read.
        """
        if size == 0 or (length := self.size()) is None or offset + size <= length:
            return
        self.grows_to = offset + size
        # posix_fallocate would write zeros where the file system has no such call.
        failed = _libc.fallocate(self._descriptors[0], 0, offset, size - 1)
        if failed and (code := ctypes.get_errno()) in _NO_ROOM:
            raise self.error(code)

    def read(self, offset: int, size: int) -> bytes:
        """Reads with ordinary buffered I/O, to validate what the engine did."""
        with self._naming_errors(), open(_path_of(self._descriptors[0]), "rb") as file:
            file.seek(offset)
            return file.read(size)

    def close(self) -> None:
        """Closes the descriptors. This can raise, as NFS may report a failed write only now."""
        with self._naming_errors(), contextlib.ExitStack() as closing:
            while self._descriptors:
                closing.callback(os.close, self._descriptors.pop())
