"""Where a site keeps its files."""

import hashlib
import os
import stat
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import platformdirs

from fleetops.errors import Refusal

# A Unix socket's path holds 103 bytes on macOS and 107 on Linux; the rest is for the socket's name.
MAX_SOCKET_FOLDER_BYTES = 90


@dataclass(frozen=True)
class Home:
    path: Path

    @classmethod
    def from_environment(cls) -> "Home":
        chosen = os.environ.get("FLEETOPS_HOME") or platformdirs.user_data_dir("fleetops")
        return cls(Path(chosen).expanduser().resolve())

    @property
    def database(self) -> Path:
        return self.path / "fleetops.sqlite3"

    @property
    def secret_key(self) -> Path:
        return self.path / "secret_key"

    @property
    def signing_key(self) -> Path:
        return self.path / "signing_key"

    @property
    def next_signing_key(self) -> Path:
        return self.path / "signing_key.next"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def replica_logs(self) -> Path:
        return self.logs / "replicas"

    @property
    def run(self) -> Path:
        return self.path / "run"

    @property
    def backups(self) -> Path:
        return self.path / "backups"

    @property
    def serving(self) -> Path:
        """Holds the process id of the latest web server that has a worker."""
        return self.run / "serving"

    @property
    def last_settings(self) -> Path:
        return self.run / "settings.json"

    @property
    def sockets(self) -> Path:
        path = os.fsencode(self.run)
        if len(path) <= MAX_SOCKET_FOLDER_BYTES:
            return self.run
        # Not $TMPDIR, which differs between shells that must agree on this path.
        return Path("/tmp") / f"fleetops-{os.getuid()}-{hashlib.sha256(path).hexdigest()[:12]}"

    @property
    def redis_socket(self) -> Path:
        return self.sockets / "redis.sock"

    @property
    def private_redis_url(self) -> str:
        return f"unix://{quote(str(self.redis_socket))}"

    def create(self) -> None:
        try:
            for folder in (self.path, self.logs, self.replica_logs, self.run, self.sockets):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            found = self.sockets.lstat()
            if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
                raise Refusal(
                    f"{self.sockets} belongs to another user. Run as them, or change FLEETOPS_HOME."
                )
            self.sockets.chmod(0o700)
        except OSError as error:
            raise Refusal(
                f"Cannot make {error.filename}: {error.strerror}. Set FLEETOPS_HOME to a folder of your own."
            ) from None
