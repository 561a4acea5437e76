"""Writes a folder whole or not at all: beside its place, and then in one rename."""

import contextlib
import ctypes
import errno
import fcntl
import glob
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from octavo._checkpoint.config import FILE_NAME

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _beside(folder: Path, state: str) -> str:
    """The start of a hidden sibling's name, short enough for any file system."""
    return f".{folder.name[:50]}.{state}-"


def _remove(folder: Path) -> None:
    """The config goes first, so that what is left never looks like a checkpoint."""
    with contextlib.suppress(OSError):
        (folder / FILE_NAME).unlink()
    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _clear_leftovers(folder: Path) -> None:
    """Of saves that were killed. One that still runs holds its lock."""
    for partial in folder.parent.glob(glob.escape(_beside(folder, "partial")) + "*"):
        with contextlib.suppress(OSError), _opened(partial) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(partial)


def _flush(path: Path) -> None:
    with _opened(path) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some file systems can't flush a folder.
            if error.errno != errno.EINVAL:
                raise


def _link_or_copy(source: str | Path, copy: str | Path) -> None:
    try:
        os.link(source, copy, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, copy, follow_symlinks=False)


def _carry_over(old: Path, new: Path, is_replaced: Callable[[str], bool]) -> None:
    for path in old.iterdir():
        if is_replaced(path.name) or (new / path.name).exists():
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, new / path.name, symlinks=True, copy_function=_link_or_copy)
        else:
            _link_or_copy(path, new / path.name)


def _exchange(first: Path, second: Path) -> bool:
    """False where the system can't, as on NFS."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    return rename is not None and rename(*paths, _RENAME_EXCHANGE) == 0


def _replace(folder: Path, partial: Path) -> None:
    """Leaves the old folder under the name of the new one."""
    if _exchange(partial, folder):
        return
    # Under a name that nothing clears away: a kill between the renames loses no file.
    aside = folder.with_name(_beside(folder, "replaced") + secrets.token_hex(4))
    folder.rename(aside)
    try:
        partial.rename(folder)
    except BaseException:
        aside.rename(folder)
        raise
    aside.rename(partial)


def _is_taken(folder: Path) -> bool:
    return folder.is_dir() and any(folder.iterdir())


def check_destination(folder: Path, overwrite: bool, remedy: str) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "It is a file, but must be a folder", str(folder))
    if os.path.ismount(folder.resolve()):
        text = "A mount point can't be written in one step; name a folder inside it"
        raise OSError(errno.EBUSY, text, str(folder))
    if _is_taken(folder) and not overwrite:
        raise FileExistsError(errno.EEXIST, f"The folder is not empty; {remedy}", str(folder))


@contextlib.contextmanager
def staged(folder: Path, overwrite: bool, is_replaced: Callable[[str], bool]) -> Iterator[Path]:
    """An empty folder that becomes `folder` at the end. The caller writes the config last.

    Whatever else the old folder holds stays, unless `is_replaced` is true of its name.
    """
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    _clear_leftovers(folder)
    partial = folder.with_name(_beside(folder, "partial") + secrets.token_hex(4))
    partial.mkdir()
    try:
        with _opened(partial) as descriptor:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield partial
            for path in (*partial.rglob("*"), partial):
                _flush(path)
            is_current = folder.is_dir() and folder.samefile(".")
            if overwrite and _is_taken(folder):
                _carry_over(folder, partial, is_replaced)
                shutil.copymode(folder, partial)
                _replace(folder, partial)
            else:
                partial.rename(folder)
            _flush(folder.parent)
            if is_current:
                os.chdir(folder)
    finally:
        _remove(partial)
