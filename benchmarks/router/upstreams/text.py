"""Makes prompts, and the one correct answer to each."""

import hashlib
from itertools import product

CHARACTERS_PER_TOKEN = 4
FILLER = "so a fox ran by the old mill and "
# One word for each value of a byte. The last few need escaping, or more than a byte, on the wire.
WORDS = [" " + "".join(letters) for letters in product("bdfgklm", "aeiouy", "nprstx")]
WORDS += ['"so"', "end\n", " été", " 日本語"]


def prompt_of(serial: int, tokens: int) -> str:
    """The serial comes first, so that no two prompts share a prefix worth routing by."""
    length = tokens * CHARACTERS_PER_TOKEN
    return (f"{serial} " + FILLER * (length // len(FILLER) + 1))[: max(length, len(str(serial)))]


def tokens_in(prompt: str) -> int:
    return max(1, len(prompt) // CHARACTERS_PER_TOKEN)


def answer_to(prompt: str, tokens: int) -> str:
    return "".join([WORDS[byte] for byte in hashlib.shake_128(prompt.encode()).digest(tokens)])
