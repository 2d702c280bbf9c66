"""The nightly sample, through a real Mosquitto."""

import json
from datetime import date, datetime, timezone
from threading import Event

import pytest

from support.mosquitto import Mosquitto, RecordingSubscriber
from support.remote_review import make_grid
from support.review_harness import ReviewHarness
from support.station_harness import make_insects
from support.waiting import wait_until
from trapd.config.station import SamplesConfig
from trapd.core.records import KEYS_PER_SWEEP
from trapd.errors import TrapdError
from trapd.mqtt.review_batches import ReviewBatch
from trapd.mqtt.samples import NightSample
from trapd.station.review.batch_builder import BatchRequest
from trapd.station.review.sample_builder import SampleBuilder, SampleRequest
from trapd.station.review.sample_sender import MAX_BACKLOG_NIGHTS, SampleSender

ACL_WITHOUT_SAMPLES = "topic write trapd/+/night\ntopic read trapd/#"


@pytest.fixture
def harness(tmp_path):
    return ReviewHarness(tmp_path, "retaining")


@pytest.fixture
def broker():
    with Mosquitto() as broker:
        yield broker


def create_sender(harness, mqtt_config, **config_keys):
    return SampleSender(
        config=SamplesConfig(**config_keys),
        mqtt_config=mqtt_config,
        station_id="test",
        database=harness.database,
        builder=SampleBuilder(harness.database, harness.review_queries, harness.crop_provider),
        get_time=lambda: datetime.now(timezone.utc),
        is_online=lambda: True,
        get_health=lambda: None,
    )


def clear_outbox(harness):
    with harness.database.transaction() as connection:
        connection.execute("DELETE FROM outbox")


def end_night(harness, night_index=0):
    harness.record_tick(night_index, 22.2)
    clear_outbox(harness)


def wait_for_samples(subscriber, sample_count):
    """Return the parts that have arrived, once `sample_count` samples are complete."""

    def list_last_parts():
        return [part for part in subscriber.get_messages("sample") if part["part"] == part["parts"] - 1]

    wait_until(lambda: len(list_last_parts()) >= sample_count)
    return subscriber.get_messages("sample")


def test_sample_follows_the_results_of_an_ended_night_once(harness, broker):
    harness.record_framed_sweep(0, 19, make_insects(5))
    sender = create_sender(harness, broker.config)
    clear_outbox(harness)
    assert not sender.is_busy()
    harness.record_tick(0, 22.2)
    with RecordingSubscriber(broker.config.port) as subscriber:
        assert not sender.send_due_samples(Event())
        clear_outbox(harness)
        assert sender.is_busy()
        assert sender.send_due_samples(Event())
        parts = wait_for_samples(subscriber, 1)
    sample = NightSample.from_json("".join(part["text"] for part in parts))
    assert [insect.crop.px_per_mm for insect in sample.insects] == [10] * 5
    assert not create_sender(harness, broker.config).is_busy()


def test_outage_sends_only_the_latest_nights(harness, broker):
    for night_index in range(MAX_BACKLOG_NIGHTS + 1):
        harness.record_sweep(night_index, 19, [])
        end_night(harness, night_index)
    with RecordingSubscriber(broker.config.port) as subscriber:
        assert create_sender(harness, broker.config).send_due_samples(Event())
        parts = wait_for_samples(subscriber, MAX_BACKLOG_NIGHTS)
    assert [part["night"] for part in parts] == [f"2027-07-0{day}" for day in range(8, 1, -1)]


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_sample_fits_the_packet_limit_and_the_size_limit(harness, broker, protocol):
    broker.restart(extra_config="max_packet_size 6000")
    harness.record_framed_sweep(0, 19, make_grid(100), noise_sigma=20)
    end_night(harness)
    sender = create_sender(harness, broker.config.model_copy(update={"protocol": protocol}), max_kb=150)
    with RecordingSubscriber(broker.config.port) as subscriber:
        assert sender.send_due_samples(Event())
        parts = wait_for_samples(subscriber, 1)
    assert 100_000 < sum(len(json.dumps(part, separators=(",", ":"))) + 50 for part in parts) < 150_000
    assert NightSample.from_json("".join(part["text"] for part in parts)).plate


def test_refused_sample_is_sent_once_the_acl_allows_it(harness, broker, caplog):
    broker.restart(acl=ACL_WITHOUT_SAMPLES)
    harness.record_framed_sweep(0, 19, make_insects(5))
    end_night(harness)
    sender = create_sender(harness, broker.config)
    assert not sender.send_due_samples(Event())
    assert "trapd/test/sample" in caplog.text
    assert not sender.is_busy()
    assert harness.result_queries.count_pending_messages() == 0

    broker.restart()
    with RecordingSubscriber(broker.config.port) as subscriber:
        assert sender.send_due_samples(Event())
        assert wait_for_samples(subscriber, 1)[0]["part"] == 0


def test_station_with_no_nightly_sample_serves_requests(harness, broker):
    harness.record_framed_sweep(0, 19, make_insects(5))
    end_night(harness)
    sender = create_sender(harness, broker.config, max_kb=0)
    assert not sender.is_busy()
    with pytest.raises(TrapdError, match="2027-06-01"):
        sender.enqueue_request(SampleRequest(date(2027, 6, 1), id="first"))
    sender.enqueue_request(SampleRequest(date(2027, 7, 1), id="second"))
    with RecordingSubscriber(broker.config.port) as subscriber:
        assert sender.send_due_samples(Event())
        parts = wait_for_samples(subscriber, 1)
    assert NightSample.from_json("".join(part["text"] for part in parts)).request_id == "second"


def test_review_batch_waits_for_results_and_is_sent_once(harness, broker):
    sweep = harness.record_framed_sweep(0, 19, make_insects(2))
    key = harness.review_queries.find_sweep(sweep.id).number * KEYS_PER_SWEEP
    harness.review_service.submit_annotations({key: "small_brown"})
    sender = create_sender(harness, broker.config, max_kb=0)
    sender.enqueue_request(BatchRequest(crop_refs=(f"{sweep.id}:0", "unknown:0")))
    with RecordingSubscriber(broker.config.port) as subscriber:
        assert not sender.send_due_samples(Event())
        clear_outbox(harness)
        assert sender.send_due_samples(Event())
        [part] = wait_for_samples(subscriber, 1)
    batch = ReviewBatch.from_json(part["text"])
    assert (part["night"], batch.pages[0].reviews[0].annotation) == (None, "small_brown")
    assert [crop is not None for crop in batch.crops.values()] == [True, False]
    assert not sender.is_busy()
