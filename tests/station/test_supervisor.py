from threading import Event

import pytest

from trapd.station import supervisor
from trapd.station.supervisor import ThreadSupervisor


def test_failed_service_is_logged_and_restarted(monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "MIN_RESTART_DELAY_S", 0.01)
    divisors = [1, 0, 0]
    threads = ThreadSupervisor(Event())
    threads.start_service("commands", lambda: 1 / divisors.pop())
    threads.raise_failure(["commands"])
    assert divisors == []
    assert [(record.args[0], record.exc_info[0]) for record in caplog.records] == [
        ("commands", ZeroDivisionError)
    ] * 2


def test_failed_service_is_not_restarted_after_stop(caplog):
    stop_event = Event()
    stop_event.set()
    threads = ThreadSupervisor(stop_event)
    threads.start_service("power", lambda: 1 / 0)
    assert threads.wait_for_any(["power"], timeout_s=30)
    assert len(caplog.records) == 1


def test_failed_essential_thread_raises_its_exception():
    threads = ThreadSupervisor(Event())
    threads.start_essential("analysis", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        threads.raise_failure(["analysis"])
