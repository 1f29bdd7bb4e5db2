"""The site's key, and signatures in OpenSSH's SSHSIG format, which `ssh-keygen -Y verify` checks."""

import base64
import hashlib
import struct
import textwrap
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fleetops.errors import Refusal
from serving.files import write_private

ALGORITHM = b"ssh-ed25519"
MAGIC = b"SSHSIG"


class SigningKey:
    def __init__(self, private: Ed25519PrivateKey) -> None:
        self._private = private
        self._blob = _strings(ALGORITHM, private.public_key().public_bytes_raw())
        self.public_key = f"{ALGORITHM.decode()} {base64.b64encode(self._blob).decode()}"
        self.fingerprint = "SHA256:" + base64.b64encode(hashlib.sha256(self._blob).digest()).decode().rstrip(
            "="
        )

    @classmethod
    def create(cls, path: Path) -> "SigningKey":
        private = Ed25519PrivateKey.generate()
        pem = private.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
        )
        write_private(path, pem)
        return cls(private)

    @classmethod
    def load(cls, path: Path) -> "SigningKey":
        try:
            private = serialization.load_ssh_private_key(path.read_bytes(), password=None)
        except (OSError, ValueError, TypeError):
            private = None
        if not isinstance(private, Ed25519PrivateKey):
            raise Refusal(
                f"The site's signing key, {path}, is missing or unreadable. Restore it from a copy."
            )
        return cls(private)

    def sign(self, message: bytes, namespace: str) -> bytes:
        context = _strings(namespace.encode(), b"", b"sha512")
        signature = self._private.sign(MAGIC + context + _strings(hashlib.sha512(message).digest()))
        blob = MAGIC + struct.pack(">I", 1) + _strings(self._blob) + context
        blob += _strings(_strings(ALGORITHM, signature))
        lines = textwrap.wrap(base64.b64encode(blob).decode(), 70)
        return "\n".join(
            ["-----BEGIN SSH SIGNATURE-----", *lines, "-----END SSH SIGNATURE-----", ""]
        ).encode()


def _strings(*values: bytes) -> bytes:
    return b"".join(struct.pack(">I", len(value)) + value for value in values)
