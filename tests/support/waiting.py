import time


def wait_until(condition, timeout_s=30):
    """Poll `condition` until it returns a truthy value, and return that value."""
    started_s = time.monotonic()
    while True:
        result = condition()
        if result:
            return result
        elapsed_s = time.monotonic() - started_s
        assert elapsed_s < timeout_s, f"condition not met within {timeout_s} s"
        # The interval grows, so that polling does not take CPU time from the awaited work.
        time.sleep(min(0.01 + elapsed_s / 50, 0.1))
