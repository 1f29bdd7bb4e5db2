"""The site's private key, in its home."""

from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from django.conf import settings

from fleetops.errors import Refusal
from fleetops.record.format import SITE
from fleetops.record.models import Signer
from fleetops.record.sshsig import public_key_of
from serving.files import write_private


def create(path: Path) -> Ed25519PrivateKey:
    key = Ed25519PrivateKey.generate()
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
    )
    write_private(path, pem)
    return key


def load(path: Path) -> Ed25519PrivateKey:
    try:
        key = serialization.load_ssh_private_key(path.read_bytes(), password=None)
    except (OSError, ValueError, TypeError):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise Refusal(f"The site's signing key, {path}, is missing or unreadable. Restore it from a copy.")
    return key


def current() -> Ed25519PrivateKey:
    """The key that is good at the head. Call it while appending, so that no rotation runs beside it."""
    path, successor = settings.HOME.signing_key, settings.HOME.next_signing_key
    good = Signer.objects.get(principal=SITE, retired=None).fingerprint
    # A rotation logs its entry before it moves the file, and may have been cut off in between.
    if successor.exists() and public_key_of(load(successor)).fingerprint == good:
        successor.replace(path)
    key = load(path)
    if public_key_of(key).fingerprint != good:
        raise Refusal(f"{path} is not the key that signs this record. Restore the one that is {good}.")
    return key
