"""`trapd collect`"""

from collections.abc import Mapping
from functools import partial
from threading import Event
from typing import Annotated

import typer

from trapd.cli.options import DEFAULT_OFFICE_CONFIG_PATH, OfficeConfigOption
from trapd.cli.output import start_logging
from trapd.cli.signals import install_stop_handlers
from trapd.config.loader import load_office_config
from trapd.config.office import RecipientConfig
from trapd.errors import TrapdError
from trapd.office.app import run_office
from trapd.office.dashboard_process import supervise_dashboard
from trapd.office.notifications.dispatcher import send_test_notification


def collect_results(
    config_path: OfficeConfigOption = DEFAULT_OFFICE_CONFIG_PATH,
    test_notifications: Annotated[
        bool, typer.Option("--try-notices", help="Send each recipient a test notification, and exit.")
    ] = False,
) -> None:
    stop_event = install_stop_handlers()
    config = load_office_config(config_path)
    if test_notifications:
        _send_test_notifications(config.notify)
    else:
        start_logging()
        serve_dashboard = partial(supervise_dashboard, config, _initialize_dashboard_process)
        run_office(config, stop_event, serve_dashboard if config.web.enabled else None)


def _initialize_dashboard_process() -> Event:
    start_logging()
    return install_stop_handlers()


def _send_test_notifications(recipients: Mapping[str, RecipientConfig]) -> None:
    """Notify each recipient, so that an invalid URL or key is found before a real alert is lost."""
    if not recipients:
        raise TrapdError("The config names no recipient. Add a table such as [notify.staff].")
    exit_status = 0
    for name, recipient in recipients.items():
        error = send_test_notification(name, recipient)
        if error:
            print(f"failed  {name}  {error}", flush=True)
            exit_status = 1
        else:
            print(f"sent    {name}", flush=True)
    raise typer.Exit(exit_status)
