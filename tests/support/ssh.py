"""Makes SSH keys with ssh-keygen."""

import subprocess

from fleetops.record.own_key import OwnKey


def make_key(folder, *options, passphrase=""):
    path = folder / "id"
    command = ["ssh-keygen", "-q", "-C", "me@MARKER-laptop", "-N", passphrase, "-f", path]
    subprocess.run([*command, *(options or ("-t", "ed25519"))], check=True)
    return OwnKey(path)
