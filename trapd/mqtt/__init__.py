"""The MQTT protocol between stations and the office: connection, messages, commands and validation."""
