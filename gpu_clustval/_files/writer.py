"""Atomic output: after any failure, the path holds either the old file or the new one.

The bytes go to a hidden temporary file in the same directory, which is then renamed. A writer locks
its temporary file, so an unlocked one was left by a killed process, and the next writer removes it.
"""

import errno
import os
import shutil
import sys
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_TEMPORARY_PREFIX, _TEMPORARY_SUFFIX = ".gpu-clustval-", ".draft"
# Some network file systems do not share locks, so another output's temporary file must also
# be this old to be removed.
_ABANDONED_SECONDS = 3600
_DESCRIPTOR_DIRECTORIES = (Path("/dev/fd"), Path("/proc/self/fd"))


def check_writable(path: Path) -> None:
    """Reject an output that cannot be written. Call it before a long computation, too."""
    target = Path(os.path.realpath(path))
    if _find_descriptor(path) is not None:
        return
    if path.is_dir() or not (path.exists() or target.parent.is_dir()):
        error = IsADirectoryError if path.is_dir() else FileNotFoundError
        raise error(f"Cannot write {path}: name a file in a directory that exists.")
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(f"Cannot write {path}, which is read-only: use another name.")
    if not _is_stream(path) and not os.access(target.parent, os.W_OK):
        raise PermissionError(f"Cannot write {path}, whose directory is read-only: use another.")


@contextmanager
def write_atomically(path: Path, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Yield a file whose contents replace `path` atomically if the block ends without an error.

    A symbolic link is followed, and the old file's permissions are kept. A pipe, a device or an
    open descriptor such as /dev/stdout cannot be replaced, and is written directly.
    """
    check_writable(path)
    descriptor = _find_descriptor(path)
    if descriptor is not None or _is_stream(path):
        sys.stdout.flush()
        with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    try:
        _remove_abandoned_files(target)
        with _create_temporary_file(target) as file:
            with file:
                _copy_permissions(target, Path(file.name))
                yield file
                file.flush()
                _sync_descriptor(file.fileno())
            (os.replace if overwrite else _rename_if_absent)(file.name, target)
    except OSError as error:
        cause = error.strerror or error
        if error.errno == errno.EBUSY:
            cause = "it is a mount point, so mount its directory instead"
        wrapped = type(error)(f"{path} could not be written, and is unchanged: {cause}.")
        wrapped.errno = error.errno
        raise wrapped from error
    _sync_directory(target.parent)


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file()


def _find_descriptor(path: Path) -> int | None:
    """Return the open descriptor that `path` refers to, which a shell may redirect to a file."""
    if path.parent in _DESCRIPTOR_DIRECTORIES and path.name.isdecimal():
        return int(path.name)
    for descriptor in (1, 2):
        with suppress(OSError):
            status = path.stat()
            if status.st_ino and os.path.samestat(status, os.fstat(descriptor)):
                return descriptor
    return None


def _make_temporary_stem(target: Path) -> str:
    # A hash, since the target's own name may already have the maximum length.
    return f"{_TEMPORARY_PREFIX}{zlib.crc32(os.fsencode(target.name)):08x}-"


@contextmanager
def _create_temporary_file(target: Path) -> Iterator[BinaryIO]:
    """Yield a new temporary file, which stays locked even once closed, and then remove it."""
    mode = 0o600 if target.exists() else 0o666  # private until it has the old file's permissions
    while True:
        path = target.with_name(_make_temporary_stem(target) + uuid.uuid4().hex + _TEMPORARY_SUFFIX)
        try:
            with (
                open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file,
                _lock_file(path) as is_locked,
            ):
                if is_locked and path.exists():  # unless another writer removed it as abandoned
                    yield file
                    return
        finally:
            with suppress(OSError):
                path.unlink()


@contextmanager
def _lock_file(path: Path) -> Iterator[bool]:
    """Hold an exclusive lock on `path`, and yield False if another writer has it."""
    with ExitStack() as stack:
        is_acquired = True
        if sys.platform != "win32":  # Windows refuses to remove an open file, which is equivalent
            import fcntl

            try:
                fcntl.flock(stack.enter_context(path.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # a file system may have no locks
                is_acquired = not isinstance(error, BlockingIOError)
        yield is_acquired


def _remove_abandoned_files(target: Path) -> None:
    for temporary in target.parent.glob(f"{_TEMPORARY_PREFIX}*{_TEMPORARY_SUFFIX}"):
        with suppress(OSError):
            is_old = time.time() - temporary.stat().st_mtime > _ABANDONED_SECONDS
            if is_old or temporary.name.startswith(_make_temporary_stem(target)):
                with _lock_file(temporary) as is_acquired:
                    if is_acquired:
                        temporary.unlink()


def _copy_permissions(target: Path, temporary: Path) -> None:
    """Copy the group, owner, mode and access list of `target`, as far as is permitted."""
    if not target.exists():
        return
    status = target.stat()
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(temporary, -1, status.st_gid)
            os.chown(temporary, status.st_uid, -1)
    with suppress(OSError):
        shutil.copystat(target, temporary)
        os.utime(temporary)


def _sync_descriptor(descriptor: int) -> None:
    """Flush to disk. Some file systems report a full disk only here."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


def _sync_directory(directory: Path) -> None:
    """Flush the rename, which a power loss could otherwise undo."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
    except PermissionError:  # on Windows, or if the directory is writable but not readable
        return
    try:
        _sync_descriptor(descriptor)
    except OSError as error:
        raise OSError(
            error.errno, f"The output is written, but {directory} failed to sync: {error.strerror}."
        ) from error
    finally:
        os.close(descriptor)


def _rename_if_absent(temporary: str, target: Path) -> None:
    try:
        os.link(temporary, target)  # unlike a rename, it fails if `target` exists
    except OSError:
        if target.exists():
            raise FileExistsError(errno.EEXIST, "another process has just created it") from None
        os.replace(temporary, target)  # a file system without hard links
