"""HTTP requests to a camera, with its basic or digest login."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import requests
import urllib3
from requests.auth import AuthBase, HTTPBasicAuth, HTTPDigestAuth

from trapd.config.camera_url import ENCODING_HINT, CameraUrl
from trapd.core.faults import CameraError, FaultCode

# A 50 MP image has 150 MB if it is not compressed.
MAX_IMAGE_BYTES = 200_000_000
CHUNK_BYTES = 2**20


class CameraHttpClient:
    def __init__(self, url: CameraUrl, timeout_s: float) -> None:
        self._url = url
        self._timeout_s = timeout_s
        self._session = requests.Session()
        # No proxy: the camera is on the station's own network, and a proxy could respond from its cache.
        self._session.trust_env = False
        # The system's certificate authorities, to which a site can add its own.
        self._session.verify = ssl.get_default_verify_paths().cafile or True
        # Embedded servers drop idle connections without notice, and serve few at once.
        self._session.headers.update({"Connection": "close", "Accept-Encoding": "identity"})
        # The login that the camera last accepted.
        self._auth: AuthBase | None = None

    def open_response(self) -> requests.Response:
        """Return a successful response, with its body unread. The caller closes it."""
        response = self._send_request(self._auth)
        if response.status_code in (401, 403) and self._url.username:
            for auth in self._list_logins(response.headers.get("WWW-Authenticate", "")):
                response.close()
                response = self._send_request(auth)
                if response.status_code != 401:
                    self._auth = auth
                    break
        if not response.ok:
            response.close()
            raise _create_status_error(response.status_code)
        return response

    def close(self) -> None:
        self._session.close()

    def _list_logins(self, challenge: str) -> list[AuthBase]:
        """Return the logins to try. A camera that asks only for a digest is never sent the plain password."""
        url = self._url
        basic = HTTPBasicAuth(url.username.encode(), url.password.encode())
        if "digest " not in challenge.lower():
            return [basic]
        digest = _DigestAuth(url.username, url.password)
        return [digest, basic] if "basic" in challenge.lower() else [digest]

    def _send_request(self, auth: AuthBase | None) -> requests.Response:
        with _translate_errors():
            return self._session.get(
                self._url.format_without_credentials(), auth=auth, timeout=self._timeout_s, stream=True
            )


class _DigestAuth(HTTPDigestAuth):
    def build_digest_header(self, method: str, url: str) -> str:
        challenge = self._thread_local.chal
        # requests does not find "auth" in "auth-int, auth".
        if challenge.get("qop"):
            challenge["qop"] = challenge["qop"].replace(" ", "")
        header = super().build_digest_header(method, url) if {"realm", "nonce"} <= challenge.keys() else None
        if header is None:
            raise CameraError(
                FaultCode.CAMERA_LOST,
                f"The camera's digest login is not supported (algorithm {challenge.get('algorithm', 'MD5')}, "
                f"qop {challenge.get('qop', 'none')}).",
                "Set it to MD5 or SHA-256, or to a basic login.",
            )
        return header


def get_content_type(response: requests.Response) -> str:
    return response.headers.get("Content-Type", "").partition(";")[0].strip().lower()


def read_chunks(response: requests.Response) -> Iterator[bytes]:
    """Yield the body as it arrives. `iter_content` would delay a stream's frames until a chunk is full."""
    with _translate_errors():
        while chunk := response.raw.read1(CHUNK_BYTES, decode_content=True):
            yield chunk


def check_image_bytes(byte_count: int) -> None:
    if byte_count > MAX_IMAGE_BYTES:
        raise CameraError(
            FaultCode.CAMERA_LOST,
            f"The camera's image is over {MAX_IMAGE_BYTES // 10**6} MB.",
            "Check [camera] source and kind.",
        )


def _create_status_error(status_code: int) -> CameraError:
    if status_code in (401, 403):
        return CameraError(
            FaultCode.CAMERA_LOST,
            f"The camera rejects the login, with HTTP status {status_code}.",
            f"Write [camera] source as http://user:password@host/path. "
            f"If the password is right, {ENCODING_HINT}.",
        )
    return CameraError(
        FaultCode.CAMERA_LOST,
        f"The camera responds with HTTP status {status_code}.",
        "Check the path in [camera] source.",
    )


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Raise `CameraError` with no chained exception, since the libraries' messages quote the URL."""
    try:
        yield
    except (requests.exceptions.SSLError, urllib3.exceptions.SSLError):
        raise CameraError(
            FaultCode.CAMERA_LOST,
            "The TLS connection to the camera failed.",
            "Add the issuer of its certificate to the system's trusted authorities, or use http:// in "
            "[camera] source.",
        ) from None
    except (OSError, ValueError, urllib3.exceptions.HTTPError):
        raise CameraError(
            FaultCode.CAMERA_LOST,
            "The camera does not respond.",
            "Check its power, its cable and [camera] source.",
        ) from None
