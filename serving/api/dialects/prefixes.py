"""Checksums of a prompt's prefixes, by which the router tells what a replica may have in its cache."""

import zlib

from serving.api.request_body import BYTES_PER_TOKEN

# A replica's prefix cache saves little on less than this.
MIN_PREFIX_BYTES = 512
SMALLEST_BLOCK_BYTES = 256


def checksums(tools: bytes, prompt: bytes, prompt_tokens: int) -> tuple[tuple[int, int], ...]:
    """Returns a checksum and a token count for some prefixes, longest first: under 60 for any prompt.

    Both texts are JSON. Chat templates put the tools before the conversation, wherever the body has them.
    """
    view, tool_tokens = memoryview(prompt), len(tools) // BYTES_PER_TOKEN
    checksum, start, found = zlib.crc32(tools), 0, []
    for end in sorted(_block_ends(len(prompt)) | _turn_ends(prompt)):
        if len(tools) + end >= MIN_PREFIX_BYTES:
            checksum, start = zlib.crc32(view[start:end], checksum), end
            found.append((checksum, tool_tokens + prompt_tokens * end // len(prompt)))
    return tuple(reversed(found))


def _block_ends(size: int) -> set[int]:
    """For each power of two, where the first block of that size ends, and where the last three do.

    So if one prompt continues another, they share an end that misses less than the text that was added.
    """
    ends, block = {0}, SMALLEST_BLOCK_BYTES
    while block < size:
        last = size // block * block
        ends.update((block, last, last - block, max(0, last - 2 * block)))
        block *= 2
    return ends


def _turn_ends(messages: bytes) -> set[int]:
    """Where the last message ends, and where the one before the last answer does: the previous turn's end."""
    # A quote inside a string is escaped, so these do not match a message's text.
    answer_role = max(0, messages.rfind(b'"assistant"'))
    answer_start = max(0, messages.rfind(b'{"', 0, answer_role))
    return {messages.rfind(b"}") + 1, messages.rfind(b"}", 0, answer_start) + 1}
