"""`trapd backup` and `trapd restore`"""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from trapd.cli.options import (
    DEFAULT_CONFIG_PATH,
    DEFAULT_OFFICE_CONFIG_PATH,
    AnyConfigOption,
    find_default_config,
)
from trapd.config.loader import load_any_config
from trapd.config.office import OfficeConfig
from trapd.config.station import StationConfig
from trapd.errors import TrapdError
from trapd.i18n import format_count
from trapd.office import backup as office_backup
from trapd.office.fleet.keys import KEY_FILE, is_key_lost
from trapd.station import backup as station_backup
from trapd.utils.backup_archive import has_format, read_archived_config
from trapd.utils.filesystem import replace_atomically
from trapd.utils.redaction import PLACEHOLDER, list_redacted_keys

BackupArgument = Annotated[Path, typer.Argument(metavar="FILE", help="The backup, a zip file.")]


def back_up_station(
    path: BackupArgument,
    config_path: AnyConfigOption = None,
    include_images: Annotated[
        bool, typer.Option("--pictures", help="Include a station's frames, which may be many GB.")
    ] = False,
    include_key: Annotated[
        bool, typer.Option("--key", help="Include an office's private key, which controls its stations.")
    ] = False,
) -> None:
    if path.exists():
        raise TrapdError(f"{path} exists already. Choose another name.")
    config_path = config_path or find_default_config()
    config = load_any_config(config_path)
    with _exit_on_termination():
        if isinstance(config, OfficeConfig):
            state_dir = config.office.state_dir
            station_count = office_backup.write_office_backup(path, state_dir, config_path, include_key)
            contents = f"the records of {format_count(station_count, 'station')}"
            omissions = "notification URL, broker password or certificate"
        else:
            sweep_count = station_backup.write_backup(path, config, config_path, include_images)
            contents = format_count(sweep_count, "sweep")
            omissions = "password or certificate"
    print(f"Wrote {contents} to {path}. It holds no {omissions}: copy those yourself.")
    if isinstance(config, OfficeConfig) and (key_path := config.office.state_dir / KEY_FILE).exists():
        if include_key:
            print("It holds the office's private key, so keep it secret.")
        else:
            print(f"It lacks the office's private key: copy {key_path} too, or add --key.")


def restore_station(
    path: BackupArgument,
    config_path: AnyConfigOption = None,
    replace: Annotated[bool, typer.Option("--replace", help="Move any existing results aside.")] = False,
) -> None:
    is_office_archive = has_format(path, office_backup.ARCHIVE_FORMAT)
    is_station_archive = has_format(path, station_backup.ARCHIVE_FORMAT)
    if config_path is None:
        default_path = DEFAULT_CONFIG_PATH if is_station_archive else find_default_config()
        config_path = DEFAULT_OFFICE_CONFIG_PATH if is_office_archive else default_path
    if not config_path.exists():
        archive_format = office_backup.ARCHIVE_FORMAT if is_office_archive else station_backup.ARCHIVE_FORMAT
        with replace_atomically(config_path) as temp_path:
            temp_path.touch(0o600)
            temp_path.write_bytes(read_archived_config(path, archive_format))
        print(f"Wrote {config_path}.")
    config = load_any_config(config_path)
    if is_station_archive if isinstance(config, OfficeConfig) else is_office_archive:
        kind = "an office's" if is_office_archive else "a station's"
        raise TrapdError(f"{path} is {kind} backup, but {config_path} is not {kind} config. Check --config.")
    _restore_state(path, config, replace)
    for key in list_redacted_keys(config_path.read_text(encoding="utf-8-sig")):
        print(
            f"A backup holds no password. Before you start trapd, replace {PLACEHOLDER} in {key} "
            f"of {config_path} with the original text."
        )


def _restore_state(path: Path, config: StationConfig | OfficeConfig, replace: bool) -> None:
    with _exit_on_termination():
        if isinstance(config, OfficeConfig):
            state_dir = config.office.state_dir
            result = office_backup.restore_office_backup(path, state_dir, replace)
            contents = f"the records of {format_count(result.record_count, 'station')}"
        else:
            state_dir = config.station.state_dir
            result = station_backup.restore_backup(path, config, replace)
            contents = f"{format_count(result.record_count, 'sweep')} of {config.station.id}"
    if result.replaced_directory:
        print(f"The previous state is now in {result.replaced_directory}.")
    print(f"Restored {contents} to {state_dir}.")
    if isinstance(config, OfficeConfig) and is_key_lost(state_dir):
        print(f"Stations pin a key that this backup lacks. Copy the office's {KEY_FILE} to {state_dir}.")


@contextmanager
def _exit_on_termination() -> Iterator[None]:
    """Raise SystemExit at SIGTERM or SIGHUP, so that temporary files are deleted."""
    # Under `nohup`, SIGHUP stays ignored.
    signals = [
        number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in signals:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
