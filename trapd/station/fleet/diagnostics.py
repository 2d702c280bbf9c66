"""The check of `trapd doctor` that shows what the office has set and deployed."""

from contextlib import suppress

from trapd.config.overrides import apply_settings, format_settings, load_settings
from trapd.config.station import StationConfig
from trapd.errors import TrapdError
from trapd.mqtt.chunks import ChunkRequest
from trapd.mqtt.connection import BlockingClient
from trapd.mqtt.desired_state import build_fleet_topic
from trapd.station.fleet.state import ReceiverState, StateStore
from trapd.utils.diagnostics import CheckWarning


def check_fleet(config: StationConfig) -> str:
    try:
        settings = load_settings(config)
        apply_settings(config, settings)
    except TrapdError as error:
        raise CheckWarning(
            f"The office's settings are ignored, and the config file's apply. {error}"
        ) from None
    summary = "The office overrides no setting."
    if settings:
        summary = f"The office overrides the config file with {format_settings(settings)}."
    if _is_fetch_rejected(config):
        raise CheckWarning(
            f"{summary} The broker rejects trapd-fleet/{config.station.id}/fetch, so nothing can "
            "arrive. Allow the topics of the example ACL."
        )
    state = StateStore(config).state
    if state.desired and state.desired.settings != settings:
        raise CheckWarning(f"{summary} Its latest settings are not in effect; `trapd fleet status` says why.")
    summary = f"{summary} {_describe_deployment(state)}".rstrip()
    if state.outcome and state.outcome.state == "rejected":
        raise CheckWarning(summary)
    return summary


def _is_fetch_rejected(config: StationConfig) -> bool:
    """Request a file that no bundle has. The broker's own check reports a failed connection."""
    request = ChunkRequest(sha256="0" * 64, offset=0, length_bytes=1)
    with suppress(TrapdError), BlockingClient(config.mqtt) as client:
        response = client.publish(build_fleet_topic(config.station.id, "fetch"), request.to_json())
        return response is None or response.is_failure
    return False


def _describe_deployment(state: ReceiverState) -> str:
    if state.outcome:
        return f"Its model {state.outcome.model} was {state.outcome.state}. {state.outcome.reason}"
    if state.desired and state.desired.model:
        return f"Its model {state.desired.model.id} is not installed yet."
    return ""
