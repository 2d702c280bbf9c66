"""`trapd fleet key`"""

from typing import Annotated

import typer

from trapd.cli.options import DEFAULT_OFFICE_CONFIG_PATH, OfficeConfigOption
from trapd.cli.output import print_error
from trapd.config.loader import load_office_config
from trapd.errors import TrapdError
from trapd.mqtt.desired_state import format_public_key
from trapd.office.fleet.keys import KEY_FILE, create_key, is_key_lost, load_public_key


def print_key(
    config_path: OfficeConfigOption = DEFAULT_OFFICE_CONFIG_PATH,
    is_replacement: Annotated[
        bool,
        typer.Option("--new", help="Replace a key that is lost. Every station must then pin the new one."),
    ] = False,
) -> None:
    state_dir = load_office_config(config_path).office.state_dir
    key_path = state_dir / KEY_FILE
    public_key = load_public_key(state_dir)
    if public_key and is_replacement:
        raise TrapdError(f"{key_path} exists. To replace it, move it away first.")
    if public_key is None:
        if not is_replacement and is_key_lost(state_dir):
            raise TrapdError(
                f"{key_path} does not exist, but stations pin a key. Restore the file's copy. "
                "If there is none, add --new, and pin the new key at every station."
            )
        public_key = format_public_key(create_key(state_dir))
        print_error(
            f"Created {key_path}. Keep it secret, and keep a copy: `trapd backup` omits it without --key."
        )
    print("# Add this to each station's trapd.toml, and restart trapd there.")
    print(f'[fleet]\npublic_key = "{public_key}"')
