"""Requests the pages and images of a station's web UI."""

import json
import re
from datetime import date
from urllib.request import Request, urlopen


class WebClient:
    def __init__(self, base_url: str) -> None:
        self._base_url = base_url

    def send_request(self, path: str, json_body: object = None) -> bytes:
        """GET `path`, or POST `json_body` to it, and return the response's body."""
        body = None if json_body is None else json.dumps(json_body).encode()
        headers = {"Origin": self._base_url, "Content-Type": "application/json"}
        with urlopen(Request(self._base_url + path, body, headers)) as response:
            content: bytes = response.read()
        return content

    def find_sweep_path(self, night: date) -> str:
        """Return the first link to a sweep on the night's page."""
        return self._find_matches(r'href="(/sweeps/[^"]+)"', f"/nights/{night}")[0]

    def list_insect_keys(self, night: date) -> list[str]:
        """Return the keys of the insects on the night's first review page."""
        return self._find_matches(r'data-insect="([^"]+)"', f"/nights/{night}/review")

    def _find_matches(self, pattern: str, path: str) -> list[str]:
        matches = re.findall(pattern, self.send_request(path).decode())
        if not matches:
            raise LookupError(f"The page {path} has no match for {pattern}.")
        return matches


def list_page_paths(night: date) -> list[str]:
    """Return the path of each page and report, except a sweep's page."""
    return [
        "/",
        f"/nights/{night}",
        f"/nights/{night}/review",
        f"/season?year={night.year}",
        "/model",
        "/report.csv",
        "/report.xlsx",
    ]


def list_image_paths(insect_keys: list[str], sweep_path: str, frame_count: int) -> list[str]:
    """Return the paths of the insects' crops and of the sweep's frame thumbnails."""
    crop_paths = [f"/crops/{key}.jpg" for key in insect_keys]
    thumbnail_paths = [f"{sweep_path}/{index}.jpg?small" for index in range(frame_count)]
    return crop_paths + thumbnail_paths
