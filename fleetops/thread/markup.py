"""Renders a safe subset of Markdown: no HTML or images, and links only to the web, mail and entries."""

import re
from collections.abc import Callable
from html import escape

from django.utils.html import format_html
from django.utils.safestring import SafeString, mark_safe
from markdown_it import MarkdownIt
from markdown_it.token import Token

EXTERNAL_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
ENTRY_LINK = re.compile(r"/entries/([1-9][0-9]{0,14})/?")
EXCERPT_BYTES = 420
MAX_CELLS = 10_000
TABLE_RULE = re.compile(r"[\s>|:-]+")


class Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(EXTERNAL_LINK.match(url) or ENTRY_LINK.fullmatch(url))


# Images would make requests to third parties; with their rule off, they render as links.
# Reference links would let a short text repeat a long URL many times.
PLAIN, WITH_TABLES = (
    Parser("commonmark", {"html": False, "breaks": True}).enable(rules).disable(["image", "reference"])
    for rules in (["strikethrough"], ["strikethrough", "table"])
)


def to_html(text: str, entry_link: Callable[[int], str]) -> SafeString:
    tokens = _parse(text, MAX_CELLS)
    if any(token.level >= PLAIN.options["maxNesting"] - 1 for token in tokens):
        # The parser drops anything nested deeper, so show the source instead.
        return format_html('<pre tabindex="0">{}</pre>', text)
    for token in tokens:
        if token.type in ("heading_open", "heading_close"):
            # The page has its own h1, and no heading may skip a level.
            token.tag = "h2"
        elif token.type == "table_open":
            token.attrSet("tabindex", "0")
        elif style := token.attrs.pop("style", None):
            # A cell's alignment. The site's Content-Security-Policy allows no inline style.
            token.attrSet("class", str(style).removeprefix("text-align:"))
        for child in token.children or []:
            if child.type == "link_open":
                _rewrite_link(child, entry_link)
    html: str = PLAIN.renderer.render(tokens, PLAIN.options, {})
    # Scrolling areas must be reachable by keyboard. Only the renderer can have written this tag.
    return mark_safe(html.replace("<pre>", '<pre tabindex="0">'))


def excerpt(text: str, max_bytes: int = EXCERPT_BYTES) -> str:
    """The beginning of a text, without its markup."""
    read = text[: 3 * max_bytes]
    parts = [
        token.content if token.children is None else _plain(token.children)
        for token in _parse(read, max_bytes)
    ]
    plain = " ".join(" ".join(parts).split())
    return clip(plain if read == text else f"{plain} …", max_bytes)


def clip(text: str, max_bytes: int) -> str:
    """Truncates a text to a size in escaped bytes, so that no text can make a page large."""
    kept = text[:max_bytes]
    while (size := len(escape(kept).encode())) > max_bytes:
        kept = kept[: len(kept) * max_bytes // size]
    if kept == text:
        return text
    last_space = kept.rfind(" ")
    return (kept[:last_space] if last_space > len(kept) * 0.8 else kept) + "…"


def _parse(text: str, max_cells: int) -> list[Token]:
    """Parses tables only up to `max_cells`. Short rows are padded, so a few lines could make many cells."""
    cells = columns = 0
    for line in text.split("\n"):
        ruled = len(re.findall("-+", line)) if TABLE_RULE.fullmatch(line) else 0
        columns = max(columns, ruled) if line.strip(" \t") else 0
        cells += columns
    return (WITH_TABLES if cells <= max_cells else PLAIN).parse(text)


def _plain(children: list[Token]) -> str:
    return "".join(" " if child.type.endswith("break") else child.content for child in children)


def _rewrite_link(link: Token, entry_link: Callable[[int], str]) -> None:
    if entry := ENTRY_LINK.fullmatch(str(link.attrGet("href"))):
        link.attrSet("href", entry_link(int(entry[1])))
    else:
        link.attrSet("rel", "nofollow ugc noreferrer")
