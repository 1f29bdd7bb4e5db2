import random
import re
from html import escape

import pytest

from fleetops.thread.markup import clip, excerpt, to_html


def html(text):
    return to_html(text, lambda seq: f"../{seq}/index.html")


def test_supported_markdown_renders():
    rendered = html(
        "#### Title\n\n*a* `b` ~~c~~ [d](/entries/4/) <https://example.org>\n\n|e|\n|-|\n|f|\n\n    g"
    )
    for part in (
        "<h2>Title",
        "<em>a",
        "<code>b",
        "<s>c",
        'href="../4/index.html"',
        "nofollow",
        "<td>f",
        "<pre ",
    ):
        assert part in rendered


@pytest.mark.parametrize(
    "text",
    [
        "<img src=x onerror=alert(1)>",
        "![a](https://example.org/pixel.png)",
        "[a](javascript:alert(1)) [b](JaVaScRiPt&colon;alert(1)) <data:text/html,x>",
        "[a](//example.org) [b](/logout/) [c]\n\n[c]: vbscript:x",
        '```"><script>\n<pre>\n```',
        '[a](https://example.org "\\" onclick=\\"x")',
    ],
)
def test_nothing_runs_or_loads(text):
    assert set(re.findall(r"<(\w+)", html(text))) <= {"p", "a", "pre", "code"}
    assert set(re.findall(r'href="(\w*:?)', html(text))) <= {"https:"}
    assert 'onclick="' not in html(text)


@pytest.mark.parametrize(
    "text",
    [
        "|" * 251 + "\n" + "-|" * 250 + "\n" + "a\n" * 250,
        "[a] " * 500 + "\n\n[a]: https://example.org/" + "x" * 5000,
    ],
    ids=["padded cells", "references"],
)
def test_a_short_text_cannot_become_a_huge_page(text):
    assert len(html(text)) < 5 * len(text)


def test_text_nested_too_deeply_is_still_shown():
    assert "deep" in html(">" * 100 + "deep")


def test_an_excerpt_is_plain_and_says_that_it_is_cut():
    assert excerpt("# A\n\n**b** [c](https://example.org)\nd") == "A b c d"
    assert excerpt("word " * 1000).endswith("word…")


def test_a_clipped_text_fits_whatever_it_holds():
    chance = random.Random(1)
    for _ in range(300):
        text, limit = "".join(chance.choices("a '<大😀", k=chance.randrange(200))), chance.randrange(1, 200)
        kept = clip(text, limit).removesuffix("…")
        assert text.startswith(kept)
        assert len(escape(kept).encode()) <= limit
