"""Lays out text for a terminal, and keeps a user's text from acting on it."""

from collections.abc import Container, Mapping, Sequence


def printable(text: str, encoding: str) -> str:
    """`text` on one line, with control characters and what `encoding` lacks spelled as escapes."""
    visible = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return visible.encode(encoding, "backslashreplace").decode(encoding)


def table(rows: Sequence[Mapping[str, str]], flush_right: Container[str] = ()) -> list[str]:
    """A line for the headings, and one for each row. A row has its cells by their headings."""
    columns = []
    for heading in rows[0]:
        cells = [heading, *(row[heading] for row in rows)]
        pad, width = str.rjust if heading in flush_right else str.ljust, max(map(len, cells))
        columns.append([pad(cell, width) for cell in cells])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]
