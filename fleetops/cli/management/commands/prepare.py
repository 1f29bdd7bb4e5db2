"""`fleetops prepare`."""

from typing import Any

from django.conf import settings

from fleetops.cli import base
from fleetops.storage import temp_files
from fleetops.storage.schema import describe_database
from fleetops.supervisor import first_run, preflight


class Command(base.Command):
    help = "Create a site's database, keys and admin, or back up and migrate a site. `up` does this too."
    example = "prepare"

    def handle(self, *args: Any, **options: Any) -> None:
        home = settings.HOME
        home.create()
        temp_files.clear()
        with preflight.lock_home(home, "prepare"):
            preflight.prepare_site(home, demo_model=None)
        if welcome := first_run.welcome(settings.PUBLIC_URL):
            self.stdout.write(welcome + "\n")
        self.stdout.write(
            f"The site is ready, in {describe_database()}.\n"
            f"Each `web` or `control` host needs a copy of {home.secret_key} and {home.signing_key}."
        )
