"""Reads the text to train on, so that the same text gives the same bytes however it was saved."""

import codecs
import os
import stat
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from octavo._train.error import TrainingError

MOST_BYTES = 2**30

_PROBE_BYTES = 8192
# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_WIDE_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


@dataclass
class Text:
    source: Path
    content: bytearray = field(default_factory=bytearray)
    files: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    """How many of a folder's entries were left out, by reason."""

    def describe_skipped(self) -> str:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in sorted(self.skipped.items()))
        return f" (skipped: {counts})" if counts else ""


def _normalized(saved: bytes) -> bytes | None:
    """Text with LF line ends, in UTF-8 unless it was in an 8-bit encoding. None if it is binary."""
    for marks, encoding in _WIDE_ENCODINGS:
        if saved.startswith(marks):
            saved = saved.decode(encoding, errors="replace").encode()
            break
    if b"\0" in saved:
        return None
    return saved.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _read_start(file: Path, size: int) -> bytes | None:
    with file.open("rb") as stream:
        return _normalized(stream.read(size))


def _walk(
    folder: Path, wanted: Callable[[Path], bool], skipped: Counter[str]
) -> Iterator[tuple[Path, int]]:
    """Each regular file and its size, depth first by name. Links lead to each place once."""
    seen = set()
    pending = [folder]
    while pending:
        path = pending.pop()
        try:
            status = path.stat()
            if (identity := (status.st_dev, status.st_ino)) in seen:
                continue
            seen.add(identity)
            if stat.S_ISDIR(status.st_mode):
                pending += sorted(filter(wanted, path.iterdir()), key=os.fsencode, reverse=True)
            elif stat.S_ISREG(status.st_mode):
                yield path, status.st_size
            else:
                skipped["special"] += 1
        except OSError:
            if path == folder:
                raise
            skipped["unreadable"] += 1


def _check_size(source: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise TrainingError(
            f"'{source}' holds more than the limit of {MOST_BYTES / 2**30:g} GiB of text; "
            "give a part of it"
        )


def _append(text: Text, content: bytes) -> None:
    if content and not content.isspace():
        text.content += content
        if not content.endswith(b"\n"):
            text.content += b"\n"
        text.files += 1


def _read_file(file: Path, size: int) -> Text:
    _check_size(file, size)
    content = _read_start(file, size)
    if content is None:
        raise TrainingError(
            f"'{file}' holds NUL bytes, so it is binary; unpack it or save it as UTF-8 text"
        )
    text = Text(file)
    _append(text, content)
    return text


def _read_folder(folder: Path, wanted: Callable[[Path], bool]) -> Text:
    text = Text(folder)

    def read_or_skip(file: Path, size: int) -> bytes | None:
        try:
            content = _read_start(file, size)
        except OSError:
            text.skipped["unreadable"] += 1
            return None
        if content is None:
            text.skipped["binary"] += 1
        return content

    # A look at each file's start refuses too much text early, and keeps large binaries unread.
    files, total = [], 0
    for file, size in _walk(folder, wanted, text.skipped):
        if read_or_skip(file, min(size, _PROBE_BYTES)):
            files.append((file, size))
            total += size
            _check_size(folder, total)
    for file, size in files:
        _append(text, read_or_skip(file, size) or b"")
    return text


def _is_visible(path: Path) -> bool:
    return not path.name.startswith(".")


def _is_library_source(path: Path) -> bool:
    # Every package's name is an identifier, and "site-packages" isn't.
    return path.suffix == ".py" or (path.name.isidentifier() and path.is_dir())


def read_text(path: Path | None) -> Text:
    """The text of a file or a folder. Without one, the source of Python's standard library."""
    source = path or Path(sysconfig.get_path("stdlib"))
    try:
        status = source.stat()
        if stat.S_ISDIR(status.st_mode):
            text = _read_folder(source, _is_visible if path else _is_library_source)
        elif stat.S_ISREG(status.st_mode):
            text = _read_file(source, status.st_size)
        else:
            raise TrainingError(f"'{source}' is a device or a pipe, but must be a file or a folder")
    except OSError as error:
        raise TrainingError(f"can't read '{source}': {error.strerror}") from error
    if not text.content:
        raise TrainingError(f"'{source}' holds no text{text.describe_skipped()}")
    return text
