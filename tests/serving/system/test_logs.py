import json
import logging
import sys

import pytest

from serving.system.logs import FORMAT_VARIABLE, Formatter, request_fields


def line(message, name="fleetops", error=None, **extra):
    try:
        if error:
            raise error
        exc_info = None
    except Exception:
        exc_info = sys.exc_info()
    return Formatter().format(
        logging.makeLogRecord({"name": name, "msg": message, "exc_info": exc_info, **extra})
    )


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("fo_0123456789_" + "ab" * 32, "abab"),
        ("redis://:hunter2@10.0.0.5", "hunter2"),
        ("postgres://maria:hun@ter2@db/site", "ter2"),
        ("unix:///redis.sock?password=hunter2&db=1", "hunter2"),
        ("Authorization: Bearer sk-0123456789abcdef", "sk-0"),
        ("key='" + "cd" * 24 + "'", "cdcd"),
        ("hf_" + "x" * 30, "xxx"),
    ],
)
def test_a_secret_is_blanked_in_a_message_and_in_an_exception(text, secret):
    written = line(text, error=ValueError(text))
    assert secret not in written
    assert written.count("[secret]") == 2


def test_an_exception_near_a_prompt_keeps_its_traceback_and_type_but_not_its_text():
    prompt = "my diagnosis"
    written = line("Failed.", "serving.router.middleware", KeyError(prompt))
    assert "test_logs.py" in written
    assert written.endswith("KeyError")
    assert prompt not in written


def test_json_is_one_line_with_its_fields(monkeypatch):
    monkeypatch.setenv(FORMAT_VARIABLE, "json")
    [written] = line("Two\nlines", error=ValueError("why"), **request_fields(b"abc", status=503)).splitlines()
    found = json.loads(written)
    assert (found["message"], found["request_id"], found["status"]) == ("Two\nlines", "abc", 503)
    assert found["exception"].endswith("ValueError: why\n")
