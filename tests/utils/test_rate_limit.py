from types import SimpleNamespace

from trapd.utils import rate_limit


def test_rate_limit_applies_until_oldest_event_leaves_window(monkeypatch):
    clock = SimpleNamespace(time_s=0, monotonic=lambda: clock.time_s)
    monkeypatch.setattr(rate_limit, "time", clock)
    limiter = rate_limit.RateLimiter(max_per_minute=2)
    limiter.record_event()
    assert not limiter.is_limit_reached()
    clock.time_s = 59
    limiter.record_event()
    assert limiter.is_limit_reached()
    clock.time_s = 60
    assert not limiter.is_limit_reached()
