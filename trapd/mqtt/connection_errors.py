"""Describes a failed connection to the broker, with its fix."""

import ssl

from paho.mqtt.reasoncodes import ReasonCode

from trapd.config.common import MqttConfig

# MQTT 5 reason codes.
RETAIN_NOT_SUPPORTED = 0x9A
QOS_NOT_SUPPORTED = 0x9B


def describe_rejection(config: MqttConfig, reason: ReasonCode) -> str:
    if reason.value == RETAIN_NOT_SUPPORTED:
        return f"The broker at {config.address} does not support retained messages. Connecting without them."
    if reason.value == QOS_NOT_SUPPORTED:
        return f"The broker at {config.address} does not support QoS 1, which trapd needs. Raise its max_qos."
    return (
        f"The broker at {config.address} rejected the connection ({reason}). Check [mqtt] username and "
        "protocol, the password (whitespace counts), and that the broker allows this client."
    )


def describe_unreachable(config: MqttConfig, error: BaseException | None = None) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"The certificate of {config.address} is not trusted ({error.verify_message}). "
            "Check [mqtt] ca_file and host, and this computer's date."
        )
    if isinstance(error, ssl.SSLError):
        return (
            f"The TLS handshake with {config.address} failed ({error.reason}). "
            "Check [mqtt] tls, port and cert_file."
        )
    tls_key = "cert_file" if config.uses_tls else "tls"
    return (
        f"No MQTT broker responds at {config.address}. "
        f"Check the address, the network, and whether the broker requires [mqtt] {tls_key}."
    )
