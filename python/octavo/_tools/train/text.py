"""Reads the text to train on, so that the same text gives the same bytes however it was saved."""

import codecs
import json
import os
import stat
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from octavo._tools.train.error import TrainingError

MAX_BYTES = 2**30

_PROBE_BYTES = 8192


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


def _read(file: Path, size: int = -1) -> bytes:
    """The text in the first `size` bytes, as UTF-8 with LF line ends. Or else a UnicodeError."""
    with file.open("rb") as stream:
        saved = stream.read(size)
    # Unlike `bytes.decode`, this allows for a last character that `size` has cut in two.
    decoder = codecs.getincrementaldecoder(json.detect_encoding(saved))()
    text = decoder.decode(saved, final=len(saved) != size)
    if "\0" in text:
        raise UnicodeError("it holds NUL characters, so it is binary")
    return text.encode().replace(b"\r\n", b"\n").replace(b"\r", b"\n")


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
    if size > MAX_BYTES:
        raise TrainingError(
            f"'{source}' holds more than the limit of {MAX_BYTES / 2**30:g} GiB of text; "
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
    text = Text(file)
    try:
        _append(text, _read(file))
    except UnicodeError as error:
        raise TrainingError(
            f"'{file}' is not text in UTF-8 or UTF-16 ({error}); unpack it or save it as UTF-8"
        ) from error
    return text


def _read_folder(folder: Path, wanted: Callable[[Path], bool]) -> Text:
    text = Text(folder)

    def read_or_skip(file: Path, size: int = -1) -> bytes:
        try:
            return _read(file, size)
        except OSError:
            text.skipped["unreadable"] += 1
        except UnicodeError:
            text.skipped["not UTF-8 or UTF-16"] += 1
        return b""

    # A look at each file's start refuses too much text early, and keeps large binaries unread.
    files, total = [], 0
    for file, size in _walk(folder, wanted, text.skipped):
        if read_or_skip(file, _PROBE_BYTES):
            files.append(file)
            total += size
            _check_size(folder, total)
    for file in files:
        _append(text, read_or_skip(file))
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
