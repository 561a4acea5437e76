"""Keeps a user's text from acting on a terminal."""


def printable(text: str, encoding: str) -> str:
    """`text` on one line, with control characters and what `encoding` lacks spelled as escapes."""
    visible = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return visible.encode(encoding, "backslashreplace").decode(encoding)
