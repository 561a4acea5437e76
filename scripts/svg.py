"""What the manual's pictures have in common."""

from collections.abc import Iterable
from html import escape


def text(x: float, y: float, content: object, anchor: str | None = None) -> str:
    """Centred on `x`, unless `anchor` is "start" or "end"."""
    side = f' text-anchor="{anchor}"' if anchor else ""
    return f'<text x="{x:g}" y="{y:g}"{side}>{escape(str(content))}</text>'


def picture(width: int, height: int, parts: Iterable[str]) -> str:
    """On white, so that it can be read on a dark page too."""
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13" text-anchor="middle">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
