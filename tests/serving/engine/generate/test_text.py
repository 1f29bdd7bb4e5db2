import random

from serving.engine.generate.text import TextStream


def decode(tokens):
    return bytes(tokens).decode(errors="replace")


def pieces_of(text, stop=()):
    stream, pieces = TextStream(decode, [], stop), []
    for byte in text.encode():
        pieces.append(stream.add(byte))
        if stream.stopped:
            break
    return [*pieces, stream.finish()]


def test_a_character_is_buffered_until_it_is_whole():
    assert pieces_of("a€") == ["a", "", "", "€", ""]


def test_the_start_of_a_stop_string_is_buffered_until_it_is_known():
    assert pieces_of("aENxENDb", ["END"]) == ["a", "", "", "ENx", "", "", "", ""]


def test_a_stream_is_the_text_up_to_its_stop_string():
    rng = random.Random(1)
    for _ in range(500):
        text, stop = ("".join(rng.choices("ab€🙂", k=length)) for length in (12, rng.randint(1, 3)))
        assert "".join(pieces_of(text, [stop])) == text.split(stop)[0]


def test_a_completion_keeps_the_space_that_a_tokenizer_strips_from_a_first_token():
    words = {0: " once", 1: " upon"}
    stream = TextStream(lambda tokens: "".join(words[token] for token in tokens).lstrip(), [0], [])
    assert stream.add(1) == " upon"


def test_a_completion_is_not_decoded_from_the_middle_of_a_character():
    def all_or_nothing(tokens):
        """As SentencePiece treats a run of bytes."""
        text = decode(tokens)
        return "\N{REPLACEMENT CHARACTER}" * len(tokens) if "\N{REPLACEMENT CHARACTER}" in text else text

    stream = TextStream(all_or_nothing, list("€€".encode()), [])
    assert [stream.add(byte) for byte in "é".encode()] == ["", "é"]
