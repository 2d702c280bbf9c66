"""What the receiver must remember across restarts. It is in no backup, so a restore draws a new nonce."""

from contextlib import suppress
from pathlib import Path
from secrets import token_hex

from pydantic import BaseModel, ConfigDict, ValidationError

from trapd.config.station import StationConfig
from trapd.mqtt.deployment import DeploymentStatus
from trapd.mqtt.desired_state import DesiredState
from trapd.utils.filesystem import write_atomically

# In the state directory.
FLEET_DIRECTORY = "fleet"
STATE_FILE = "receiver.json"


class ReceiverState(BaseModel):
    model_config = ConfigDict(frozen=True)

    # The state is void once the config has another id or key.
    station: str
    public_key: str
    # Without this file the last sequence is unknown, so a new nonce voids all that was signed before.
    nonce: str
    desired: DesiredState | None = None
    # The final status of `desired.model`, or None until it has one.
    outcome: DeploymentStatus | None = None
    # For `desired.model`: how often a received file has failed its digest.
    corrupt_count: int = 0

    @property
    def sequence(self) -> int:
        return self.desired.sequence if self.desired else 0


class StateStore:
    """`state` changes only once it is on the disk. Each method raises OSError if it cannot write."""

    def __init__(self, config: StationConfig) -> None:
        self.directory = config.station.state_dir / FLEET_DIRECTORY
        self._path = self.directory / STATE_FILE
        stored_state = _read_state(self._path)
        identity = (config.station.id, config.fleet.public_key)
        if stored_state and (stored_state.station, stored_state.public_key) == identity:
            self.state = stored_state
        else:
            self.state = ReceiverState(station=identity[0], public_key=identity[1], nonce=token_hex(16))

    def save_nonce(self) -> None:
        """Store a new nonce if the disk allows it. If not, the next start draws another, which is safe."""
        if _read_state(self._path) != self.state:
            with suppress(OSError):
                self._save_state(self.state)

    def save_desired(self, desired: DesiredState) -> None:
        changes: dict[str, object] = {"desired": desired}
        previous_target = self.state.desired.model if self.state.desired else None
        if desired.model != previous_target:
            changes |= {"outcome": None, "corrupt_count": 0}
        self._save_state(self.state.model_copy(update=changes))

    def save_outcome(self, outcome: DeploymentStatus) -> None:
        self._save_state(self.state.model_copy(update={"outcome": outcome}))

    def save_corrupt_count(self, corrupt_count: int) -> None:
        self._save_state(self.state.model_copy(update={"corrupt_count": corrupt_count}))

    def _save_state(self, state: ReceiverState) -> None:
        write_atomically(self._path, state.model_dump_json(indent=2).encode())
        self.state = state


def _read_state(path: Path) -> ReceiverState | None:
    try:
        return ReceiverState.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None
