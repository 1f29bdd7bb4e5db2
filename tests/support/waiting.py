import time


def wait_for(condition, timeout_s=30):
    """The condition's first true value."""
    give_up_at = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"still false after {timeout_s} s"
        time.sleep(0.02)
    return value
