import json

import jinja2

from support.office import build_office_config, make_night_payload, run_office_in_background
from trapd.mqtt.connection import BlockingClient

STATION_ID = "稻田"
STATE_TOPIC = f"trapd-office/{STATION_ID}"
TEMPLATE_LIKE_LABEL = "{{ 1/0 }} 褐"


def read_retained_payloads(mqtt_config, *topics):
    with BlockingClient(mqtt_config) as client:
        messages = client.subscribe(*topics, "end-marker")
        # The broker sends its retained messages before any later one.
        client.publish("end-marker", "")
        payloads = {}
        while True:
            message = messages.get(timeout=10)
            if message.topic == "end-marker":
                return payloads
            payloads[message.topic] = json.loads(message.payload)


def test_sensors_show_latest_night_and_keep_labels_out_of_templates(tmp_path, mosquitto):
    config = build_office_config(tmp_path, mosquitto.config, home_assistant=True)
    with run_office_in_background(config) as office:
        office.publish_payload(make_night_payload(STATION_ID, "2026-07-02", 12, label=TEMPLATE_LIKE_LABEL))
        office.publish_payload(make_night_payload(STATION_ID, "2026-07-01", 99, 2, label=TEMPLATE_LIKE_LABEL))
        # The office publishes after it commits, so only a second marker shows that it has done so.
        office.wait_until_stored()
        office.wait_until_stored()
    payloads = read_retained_payloads(mosquitto.config, "homeassistant/sensor/+/+/config", "trapd-office/+")
    sensors = {
        topic: sensor for topic, sensor in payloads.items() if sensor.get("state_topic") == STATE_TOPIC
    }
    values = {
        sensor["name"]: jinja2.Template(sensor["value_template"]).render(value_json=payloads[STATE_TOPIC])
        for sensor in sensors.values()
    }
    assert values == {
        "Night": "2026-07-02",
        "Night's status": "complete",
        "Open alerts": "0",
        "All planthoppers": "12",
        TEMPLATE_LIKE_LABEL: "12",
    }
    assert all(topic.isascii() for topic in sensors)
