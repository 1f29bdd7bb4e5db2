import time


def wait_for(condition, timeout_s=30):
    """The condition's first true value. The longer it takes, the less often it is asked."""
    began = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - began
        assert waited_s < timeout_s, f"still false after {timeout_s} s"
        time.sleep(min(0.005 + waited_s / 8, 0.3))
    return value
