"""Follows a site's links with Django's test client."""

import re
from html.parser import HTMLParser
from urllib.parse import urldefrag, urljoin


class Addresses(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.found = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.found += [value for name, value in attributes if name in ("href", "src")]


def links_in(html, base):
    return [urldefrag(urljoin(base, address)).url for address in Addresses(html).found]


def crawl(client, paths, leaving_out="^$"):
    """Follows links from these paths, and returns every response by path."""
    waiting, responses = list(paths), {}
    while waiting:
        if (path := waiting.pop()) in responses or not path.startswith("/") or path.startswith("/static/"):
            continue
        if re.search(leaving_out, path):
            continue
        responses[path] = response = client.get(path)
        if "html" in response["Content-Type"]:
            waiting += links_in(response.text, path)
    return responses
