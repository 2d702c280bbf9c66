"""The web UI's TLS certificate: the configured one, or a self-signed one in the state directory."""

import fcntl
import ipaddress
import logging
import os
import socket
import ssl
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from trapd.config.common import WebServerConfig
from trapd.errors import TrapdError
from trapd.utils.filesystem import replace_atomically

log = logging.getLogger(__name__)
# One file holds the key and the certificate, so that a power loss cannot separate them.
GENERATED_PEM_PATH = Path("tls/web.pem")
# The validity is fixed, because the clock may be wrong, and because users pin the fingerprint.
NOT_VALID_BEFORE = datetime(2020, 1, 1, tzinfo=timezone.utc)
# RFC 5280 reserves this value for a certificate that does not expire.
NOT_VALID_AFTER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=timezone.utc)


class TlsCredentials(NamedTuple):
    context: ssl.SSLContext
    certificate: x509.Certificate

    @property
    def fingerprint(self) -> str:
        """The certificate's SHA-256 digest, in the format of `openssl x509 -fingerprint`."""
        return self.certificate.fingerprint(hashes.SHA256()).hex(":").upper()


def load_tls_credentials(config: WebServerConfig, state_dir: Path) -> TlsCredentials:
    """Load `config.cert_file`. Without one, load the self-signed certificate, generating it if necessary."""
    if config.cert_file:
        return _load_configured_credentials(Path(config.cert_file), Path(config.key_file or config.cert_file))
    pem_path = state_dir / GENERATED_PEM_PATH
    try:
        return _load_generated_credentials(pem_path, config.host)
    except OSError as error:
        raise TrapdError(
            f"Cannot read or create the TLS certificate {pem_path}: {error.strerror}. "
            "Check the free space and the owner of the state directory."
        ) from None


def _load_configured_credentials(certificate_path: Path, key_path: Path) -> TlsCredentials:
    try:
        return _load_credentials(certificate_path, key_path)
    except (ssl.SSLError, ValueError):
        reason = "expected a PEM certificate and its own unencrypted PEM key"
    except OSError as error:
        reason = str(error.strerror)
    raise TrapdError(
        f"Cannot load the certificate {certificate_path} with the key in {key_path}: {reason}. "
        "Check [web] cert_file and key_file."
    )


def _load_generated_credentials(pem_path: Path, host: str) -> TlsCredentials:
    directory = pem_path.parent
    directory.parent.mkdir(parents=True, exist_ok=True)
    directory.mkdir(mode=0o700, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        # `trapd doctor` and the daemon must not each generate a certificate.
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            return _load_credentials(pem_path, pem_path)
        except FileNotFoundError:
            log.info("Generating a TLS certificate in %s", pem_path)
        except (ssl.SSLError, ValueError):
            log.warning("%s is corrupt, and is replaced by a certificate with a new fingerprint", pem_path)
        _write_private_file(pem_path, generate_certificate_pem(host))
        return _load_credentials(pem_path, pem_path)
    finally:
        os.close(descriptor)


def _load_credentials(certificate_path: Path, key_path: Path) -> TlsCredentials:
    certificate = x509.load_pem_x509_certificates(certificate_path.read_bytes())[0]
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    # Without a password argument, OpenSSL would prompt on the terminal for an encrypted key.
    context.load_cert_chain(certificate_path, key_path, password="")
    return TlsCredentials(context, certificate)


def _write_private_file(path: Path, content: bytes) -> None:
    with replace_atomically(path) as temp_path:
        temp_path.touch(mode=0o600)
        temp_path.write_bytes(content)
        if os.geteuid() == 0:
            # After `sudo trapd doctor`, the state directory's owner must still be able to read the key.
            owner = path.parent.parent.stat()
            for owned_path in (path.parent, temp_path):
                os.chown(owned_path, owner.st_uid, owner.st_gid, follow_symlinks=False)


def generate_certificate_pem(host: str) -> bytes:
    """Return a new private key, followed by a self-signed certificate for `host` and this computer."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "trapd")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(NOT_VALID_BEFORE)
        .not_valid_after(NOT_VALID_AFTER)
        .add_extension(x509.SubjectAlternativeName(_list_alternative_names(host)), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    key_pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return key_pem + certificate.public_bytes(serialization.Encoding.PEM)


def _list_alternative_names(host: str) -> list[x509.GeneralName]:
    names: list[x509.GeneralName] = []
    for name in dict.fromkeys([host, socket.gethostname(), "localhost", "127.0.0.1"]):
        try:
            names.append(x509.IPAddress(ipaddress.ip_address(name)))
        except ValueError:
            # A computer's name need not be a valid DNS name.
            with suppress(ValueError):
                names.append(x509.DNSName(name.encode("idna").decode()))
    return names
