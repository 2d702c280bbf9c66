"""The web UI's check in `trapd doctor`, for a station and for an office."""

import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from trapd.config.common import WebServerConfig
from trapd.utils.diagnostics import CheckWarning
from trapd.web.tls import load_tls_credentials


def check_web_server(web: WebServerConfig, state_dir: Path, access: str, now_s: float) -> str:
    """Describe the server's URLs and certificate. `access` says who can use it: "with a password"."""
    summary = f"It is served at {' and '.join(map(web.format_url, _list_web_hosts(web)))}, {access}."
    if web.tls_proxy:
        return f"{summary} Only the TLS proxy should be able to reach it."
    if not web.uses_tls:
        return summary
    credentials = load_tls_credentials(web, state_dir)
    summary += f" Its certificate's SHA-256 fingerprint is {credentials.fingerprint}."
    expiry = credentials.certificate.not_valid_after_utc
    if expiry.timestamp() < now_s:
        raise CheckWarning(f"{summary} It expired on {expiry:%Y-%m-%d}. Renew [web] cert_file.")
    return summary


def _list_web_hosts(config: WebServerConfig) -> list[str]:
    """Return `config.host`, or this computer's addresses of the same family if it is a wildcard."""
    if config.host not in ("0.0.0.0", "::"):
        return [config.host]
    addresses = []
    with suppress(OSError, subprocess.SubprocessError):
        addresses = subprocess.run(
            ["hostname", "-I"], capture_output=True, text=True, timeout=5
        ).stdout.split()
    is_ipv6 = ":" in config.host
    return [address for address in addresses if (":" in address) == is_ipv6] or [socket.gethostname()]
