"""What `octavo train` reads from files and folders."""

import codecs
import os
import sysconfig
from pathlib import Path

import pytest

from octavo._tools.train.error import TrainingError
from octavo._tools.train.text import MAX_BYTES, read_text

TEXT = "Café ☕ 𝄞\n\n    second line\n"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def grow(file, size):
    """Pads with a hole, which takes no room on the disk."""
    os.truncate(file, size)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_is_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    write(tmp_path, {"a": ("\ufeff" + TEXT.replace("\n", line_end)).encode(encoding)})
    assert read_text(tmp_path / "a").content == TEXT.encode()
    assert read_text(tmp_path).content == TEXT.encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_is_optional(tmp_path, encoding):
    assert read_text(write(tmp_path, {"a": TEXT.encode(encoding)}) / "a").content == TEXT.encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(4))
def test_a_character_may_lie_across_any_offset(tmp_path, encoding, shift):
    text = "x" * shift + "𝄞" * 5000 + "\n"
    assert read_text(write(tmp_path, {"a": text.encode(encoding)})).content == text.encode()


@pytest.mark.parametrize(
    "content", [TEXT[:5].encode("cp1252"), "a☕".encode()[:-1], TEXT.encode("utf-16")[:-1]]
)
def test_other_encodings_fail_alone_and_are_skipped_in_a_folder(tmp_path, content):
    write(tmp_path, {"a": content, "b": b"1"})
    with pytest.raises(TrainingError, match=r"a' is not text in .*position.*save it as UTF-8"):
        read_text(tmp_path / "a")
    text = read_text(tmp_path)
    assert (text.content, text.skipped) == (b"1\n", {"not UTF-8 or UTF-16": 1})


def test_a_folder_is_read_depth_first_by_name(tmp_path):
    write(tmp_path, {"c": b"4", "b/z": b"3\n", "b/a/a": b"2", "a": b"1", "d": b""})
    text = read_text(tmp_path)
    assert (text.content, text.files, text.skipped) == (b"1\n2\n3\n4\n", 4, {})


def test_a_folder_gives_only_its_visible_text(tmp_path):
    late_nul = b"x" * 10_000 + b"\0"
    write(tmp_path, {"a": b"1", ".b": b"2", ".git/c": b"3", "weights": b"\0", "d": late_nul})
    grow(tmp_path / "weights", 2 * MAX_BYTES)
    os.mkfifo(tmp_path / "pipe")
    text = read_text(tmp_path)
    assert (text.content, text.skipped) == (b"1\n", {"not UTF-8 or UTF-16": 2, "special": 1})
    assert read_text(tmp_path / ".git").content == b"3\n"


def test_links_lead_to_each_place_once(tmp_path):
    folder = write(tmp_path, {"data/a": b"1", "elsewhere/b": b"2"}) / "data"
    links = {"again": "a", "broken": "gone", "loop": ".", "out": "../elsewhere", "self": "self"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    text = read_text(folder)
    assert (text.content, text.skipped) == (b"1\n2\n", {"unreadable": 2})


def test_an_unreadable_file_fails_alone_and_is_skipped_in_a_folder(tmp_path, monkeypatch):
    write(tmp_path, {"open": b"1", "locked": b"2"})
    real_open = Path.open

    # File modes don't bind root.
    def refusing_open(path, *arguments):
        if path.name == "locked":
            raise PermissionError(13, "Permission denied")
        return real_open(path, *arguments)

    monkeypatch.setattr(Path, "open", refusing_open)
    text = read_text(tmp_path)
    assert (text.content, text.skipped) == (b"1\n", {"unreadable": 1})
    with pytest.raises(TrainingError, match="locked': Permission denied"):
        read_text(tmp_path / "locked")


@pytest.mark.parametrize("content", [b"", b" \r\n\n", codecs.BOM_UTF8, codecs.BOM_UTF16_LE])
def test_a_blank_file_is_refused(tmp_path, content):
    with pytest.raises(TrainingError, match="holds no text"):
        read_text(write(tmp_path, {"a": content}) / "a")


def test_what_is_not_text_is_refused(tmp_path):
    write(tmp_path, {"a.zip": b"PK\x03\x04\0"})
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(TrainingError, match="is binary"):
        read_text(tmp_path / "a.zip")
    with pytest.raises(TrainingError, match="is a device or a pipe"):
        read_text(tmp_path / "pipe")
    with pytest.raises(
        TrainingError, match=r"no text \(skipped: 1 not UTF-8 or UTF-16, 1 special\)"
    ):
        read_text(tmp_path)


def test_too_much_text_is_refused(tmp_path):
    write(tmp_path, dict.fromkeys(("halves/a", "halves/b", "whole"), b"x" * 10_000))
    for name, size in {"halves/a": 0.5, "halves/b": 0.5, "whole": 1}.items():
        grow(tmp_path / name, int(size * MAX_BYTES) + 1)
    for name in ("halves", "whole"):
        with pytest.raises(TrainingError, match="limit of 1 GiB"):
            read_text(tmp_path / name)


def test_the_default_is_the_standard_librarys_own_source(tmp_path, monkeypatch):
    files = {"json/a.py": b"1", "os.py": b"2", "LICENSE.txt": b"3", "site-packages/b.py": b"4"}
    monkeypatch.setattr(sysconfig, "get_path", {"stdlib": str(write(tmp_path, files))}.get)
    assert read_text(None).content == b"1\n2\n"
