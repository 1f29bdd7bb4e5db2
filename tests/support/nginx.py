"""nginx, with a file from deploy/nginx in which only what an operator must change is changed."""

import socket
import ssl
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx2

from benchmarks.router.loopback import free_port
from tests.support.waiting import wait_for

DEPLOY = Path(__file__).parents[2] / "deploy"
TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


class Nginx:
    def __init__(self, folder, address="127.0.0.1"):
        self.folder, self.address, self.port, self.plain_port = folder, address, free_port(), free_port()
        self.url = f"https://{address}:{self.port}"
        folder.mkdir()
        self.certificate = folder / "fullchain.pem"
        made = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=site"
        files = ("-keyout", folder / "privkey.pem", "-out", self.certificate)
        subprocess.run(
            ["openssl", *made.split(), "-addext", f"subjectAltName=IP:{address}", *files], check=True
        )

    def client(self):
        trust = ssl.create_default_context(cafile=self.certificate)
        return httpx2.Client(base_url=self.url, verify=trust, trust_env=False, timeout=60)

    @contextmanager
    def serving(self, name, changes):
        text, folder = (DEPLOY / "nginx" / name).read_text(), self.folder
        own = {
            "listen 443": f"listen {self.address}:{self.port}",
            "listen 80": f"listen {self.address}:{self.plain_port}",
            "/etc/ssl/fleetops": folder,
            "/var/log/nginx": folder,
        }
        for stated, changed in (own | changes).items():
            text = text.replace(stated, str(changed))
        paths = "".join(f"{each}_temp_path {folder}/{each}; " for each in TEMPORARY)
        whole = (
            f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {paths}\n{text} }}"
        )
        (folder / "nginx.conf").write_text(whole)
        with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
            try:
                wait_for(self._listens)
                yield self
            finally:
                nginx.kill()

    def _listens(self):
        with socket.socket() as connection:
            return connection.connect_ex((self.address, self.port)) == 0
