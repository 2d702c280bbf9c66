"""A station and an office whose messages the test delivers, drops or repeats. No broker is involved."""

import json
import re
from datetime import date

from support.review_harness import ReviewHarness
from support.station_harness import get_timestamp
from support.web import create_dashboard_client
from trapd.mqtt.commands import MAX_COMMAND_BYTES, parse_command
from trapd.mqtt.connection import ReceivedMessage
from trapd.mqtt.messages import ReplyMessage
from trapd.mqtt.samples import split_sample
from trapd.office.review.delivery import MAX_RETRY_DELAY_S, ReviewDelivery
from trapd.office.review.sync import ReviewReceiver
from trapd.station.backup import restore_backup, write_backup
from trapd.station.command_handlers import CommandHandlers
from trapd.station.review.office_reviews import OfficeReviewService
from trapd.station.review.sample_builder import SampleBuilder, SampleRequest

NIGHT = "2027-07-01"
NIGHT_URL = f"/stations/test/nights/{NIGHT}"
MAX_SAMPLE_BYTES = 480_000


def make_grid(count, labels=("brown",)):
    """Return up to 165 insects within one frame, with `labels` in turn."""
    return [
        (4 + 4.7 * (index % 15), 4 + 5 * (index // 15) + index**2 % 5 / 4, labels[index % len(labels)])
        for index in range(count)
    ]


def to_received(message):
    return ReceivedMessage(message.topic, message.to_json().encode(), False, 1, 1, 1)


def list_grid_keys(response):
    return re.findall(r'data-insect="([^"]+)"', response.text)


class RemoteReview:
    def __init__(self, state_dir, office, kind="retaining"):
        state_dir.mkdir()
        self.station = ReviewHarness(state_dir, kind)
        self.office = office
        self.now_s = get_timestamp(0, 23)
        self.client = create_dashboard_client(office.config, get_time_s=lambda: self.now_s)
        self.accepts_reviews = True
        self.restart_office()

    def restart_office(self, max_sample_bytes=10**9):
        self.delivery = ReviewDelivery(self.office.database)
        self.receiver = ReviewReceiver(self.office.database, self.delivery, max_sample_bytes)

    def record_night(self, insects, night_index=0):
        """Record and deliver a night in which `insects` arrive, with its sample. Return its sweeps."""
        sweeps = [
            self.station.record_framed_sweep(night_index, 18, []),
            self.station.record_framed_sweep(night_index, 19, insects),
            self.station.record_framed_sweep(night_index, 20, insects),
        ]
        self.station.record_tick(night_index, 22.2)
        self.deliver_results()
        self.deliver_sample(SampleRequest(date(2027, 7, 1 + night_index)))
        return sweeps

    def deliver_results(self):
        health = self.station.health.report_health(self.station.now_s).to_dict()
        self.office.ingest_payloads(
            *self.station.list_messages("night"), health | {"reviews": self.accepts_reviews}
        )

    def build_parts(self, request, max_bytes=MAX_SAMPLE_BYTES):
        station = self.station
        builder = SampleBuilder(station.database, station.review_queries, station.crop_provider)
        payload = builder.build_payload(request, max_bytes)
        night = request.night if isinstance(request, SampleRequest) else None
        return split_sample(payload, "test", night, station.schedule.to_local_time(station.now_s))

    def deliver_messages(self, messages):
        self.receiver.store_batch([to_received(message) for message in messages], self.now_s)

    def deliver_sample(self, request):
        self.deliver_messages(self.build_parts(request))

    def collect_command(self):
        """Let all timeouts pass, and return the office's next command, if any."""
        self.now_s += MAX_RETRY_DELAY_S
        return self.delivery.collect_commands(self.now_s).get("test")

    def execute_command(self, command):
        """Run `command` at the station. Return its reply, followed by the parts of any sample."""
        station = self.station
        requests = []
        handlers = CommandHandlers(
            diagnostics=None,
            plan=None,
            schedule=station.schedule,
            clock=None,
            scheduler_state=None,
            database=station.database,
            health_monitor=station.health,
            result_queries=station.result_queries,
            review_queries=station.review_queries,
            review_service=station.review_service,
            office_review_service=OfficeReviewService(
                station.database,
                station.writer,
                station.review_queries,
                station.review_service,
                lambda: station.now_s,
            ),
            crop_provider=station.crop_provider,
            enqueue_sample=requests.append,
        )
        assert len(command.to_json().encode()) <= MAX_COMMAND_BYTES
        result = handlers.execute_command(parse_command(command.to_json()))
        reply = self.build_reply(command, "done", result.text, json.loads(json.dumps(result.data)))
        return [reply, *(part for request in requests for part in self.build_parts(request))]

    def build_reply(self, command, outcome, text, result=None):
        envelope = self.station.message_factory.build_envelope(self.station.now_s)
        return ReplyMessage(
            **envelope, command_id=command.id, outcome=outcome, text=text, result=result or {}
        )

    def synchronize(self):
        """Exchange messages until the office has nothing to send."""
        self.deliver_results()
        for _ in range(20):
            command = self.collect_command()
            if command is None:
                return
            self.deliver_messages(self.execute_command(command))
            self.deliver_results()
        raise AssertionError("the office still sends commands after 20 exchanges")

    def back_up_station(self, path):
        config_path = path.with_suffix(".toml")
        config_path.write_text("")
        write_backup(path, self.station.config, config_path, include_images=True)

    def restore_station(self, path):
        restore_backup(path, self.station.config, replace=True)
        self.station.restart()
        self.station.record_tick(0, 23)

    def start_audit(self):
        """Start the audit in the dashboard, and return its insects' keys."""
        return list_grid_keys(self.client.post(f"{NIGHT_URL}/audit", follow_redirects=True))

    def list_review_keys(self, **query):
        return list_grid_keys(self.client.get(f"{NIGHT_URL}/review", query_string=query))

    def annotate(self, annotations, expected=None):
        body = {"annotations": annotations, "expected": expected or {}}
        return self.client.post("/stations/test/corrections", json=body)

    def list_outcomes(self):
        return [review.outcome for review in self.office.database.reviews.list_reviews("test", NIGHT)]

    def get_station_night(self):
        return self.station.result_queries.get_night(NIGHT).message

    def get_office_night(self):
        return self.office.database.get_night_message("test", date.fromisoformat(NIGHT))
