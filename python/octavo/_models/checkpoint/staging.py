"""Writes a folder whole or not at all: beside its place, and then in one rename."""

import contextlib
import ctypes
import errno
import fcntl
import glob
import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from octavo._models.checkpoint.config import FILE_NAME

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
    """Removes the folders of killed saves. A save that still runs holds its lock."""
    for partial in folder.parent.glob(glob.escape(_beside(folder, "partial")) + "[0-9a-f]" * 8):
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


def _keep(old: Path, new: Path) -> None:
    """Links a file, or each file in a folder, under a second name."""
    if _is_folder(old):
        new.mkdir()
        for path in old.iterdir():
            _keep(path, new / path.name)
        shutil.copystat(old, new)
        return
    try:
        os.link(old, new, follow_symlinks=False)
    except OSError as error:
        # Removing the old folder would delete the file from the volume that is mounted there.
        if error.errno == errno.EXDEV:
            text = "It is mounted from elsewhere, so the folder around it can't be replaced"
            raise OSError(errno.EXDEV, text, str(old)) from error
        shutil.copy2(old, new, follow_symlinks=False)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _carry_over(old: Path, new: Path, replaced: Collection[str] = ()) -> None:
    """Keeps all of `old` but the files that are `replaced`, or that `new` has too."""
    for path in old.iterdir():
        twin = new / path.name
        if not os.path.lexists(twin):
            if path.name not in replaced or path.is_dir():
                _keep(path, twin)
        elif _is_folder(path) and _is_folder(twin):
            _carry_over(path, twin)
        elif _is_folder(path) or _is_folder(twin):
            text = "The checkpoint needs its name, and only a file replaces a file; move it away"
            raise FileExistsError(errno.EEXIST, text, str(path))


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two paths atomically. Returns False where the system can't, as on NFS."""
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
    real = folder.resolve()
    above = next((each for each in real.parents if each.exists()), real)
    for path in (above, real) if real.exists() else (above,):
        if not path.is_dir():
            raise NotADirectoryError(errno.ENOTDIR, "It is a file, but must be a folder", str(path))
        if not os.access(path, os.W_OK):
            text = "Both the folder and the one that holds it must be writable"
            raise PermissionError(errno.EACCES, text, str(path))
    if os.path.ismount(real):
        text = "A mount point can't be written in one step; name a folder inside it"
        raise OSError(errno.EBUSY, text, str(folder))
    if _is_taken(folder) and not overwrite:
        raise FileExistsError(errno.EEXIST, f"The folder is not empty; {remedy}", str(folder))


def _put_in_place(partial: Path, folder: Path, overwrite: bool, replaced: Collection[str]) -> None:
    for path in (*partial.rglob("*"), partial):
        _flush(path)
    current = os.path.realpath("/proc/self/cwd")
    if overwrite and _is_taken(folder):
        _carry_over(folder, partial, replaced)
        _replace(folder, partial)
        # Another program may have added a file to the old folder in the meantime.
        _carry_over(partial, folder, replaced)
    else:
        partial.rename(folder)
    _flush(folder.parent)
    if Path(current).is_relative_to(folder):
        os.chdir(current)


@contextlib.contextmanager
def staged(folder: Path, overwrite: bool, replaced: Collection[str]) -> Iterator[Path]:
    """An empty folder that becomes `folder` at the end. The caller writes the config last.

    Whatever else the old folder holds stays, but for the files that are named in `replaced`.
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
            if folder.is_dir():
                shutil.copymode(folder, partial)
            yield partial
            _put_in_place(partial, folder, overwrite, replaced)
    except OSError as error:
        # The hidden folder means nothing to the user.
        named = str(error.filename2 or error.filename or partial)
        if error.errno and named.startswith(str(partial)):
            raise OSError(error.errno, error.strerror, str(folder)) from error
        raise
    finally:
        _remove(partial)
