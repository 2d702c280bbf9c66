"""paho's client, configured from `[mqtt]`, and extended to honour the broker's Receive Maximum."""

import ssl

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion

from trapd.config.common import MqttConfig, read_password
from trapd.errors import TrapdError

# paho's default.
MAX_IN_FLIGHT = 20


class FlowControlledClient(Client):
    def set_receive_maximum(self, receive_maximum: int) -> None:
        """Limit the unacknowledged messages. paho's own setter refuses once the broker's limit is known."""
        self._max_inflight_messages = min(receive_maximum, MAX_IN_FLIGHT)


def create_client(config: MqttConfig, client_id: str, persistent_session: bool) -> FlowControlledClient:
    """Raise TrapdError if the password or a certificate does not load."""
    password = read_password(config, "mqtt")
    is_v5 = config.protocol == "5"
    client = FlowControlledClient(
        CallbackAPIVersion.VERSION2,
        client_id,
        # MQTT 5 sets this on connecting instead.
        clean_session=None if is_v5 else not persistent_session,
        protocol=MQTTProtocolVersion.MQTTv5 if is_v5 else MQTTProtocolVersion.MQTTv311,
        manual_ack=persistent_session,
    )
    if config.uses_tls:
        client.tls_set_context(_create_tls_context(config))
    if config.username:
        client.username_pw_set(config.username, password)
    return client


def _create_tls_context(config: MqttConfig) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=config.ca_file or None)
    except OSError as error:
        raise TrapdError(
            f"[mqtt] ca_file {config.ca_file} is not a readable PEM file: {error.strerror}."
        ) from None
    if config.cert_file:
        try:
            # Without `password`, OpenSSL would prompt for a passphrase on an unattended terminal.
            context.load_cert_chain(config.cert_file, config.key_file or None, password="")
        except OSError as error:
            raise TrapdError(
                f"Cannot load [mqtt] cert_file and key_file: {error.strerror}. "
                "They must be a matching pair of PEM files, and the key must have no passphrase."
            ) from None
    return context
