"""`fleetops restore` builds the site from a backup."""

from argparse import ArgumentParser
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from django.conf import settings

from fleetops.cli import base
from fleetops.storage import archive
from fleetops.storage.restore import restore
from fleetops.storage.schema import describe_database
from fleetops.supervisor import preflight


class Command(base.Command):
    help = "Check a backup, and restore the site from it into FLEETOPS_HOME and the database at DATABASE_URL."
    example = "restore site.fleetops --catch-up https://record.example.org"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", metavar="FILE")
        parser.add_argument("--catch-up", metavar="DIR_OR_URL", help="an export or mirror with later entries")
        help = "overwrite the existing site, after backing it up; its later entries are kept"
        parser.add_argument("--replace", action="store_true", help=help)
        base.add_json(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        home = settings.HOME
        with archive.open_verified(Path(options["file"]).expanduser()) as backup, ExitStack() as locks:
            home.create()
            for command in preflight.DATABASE_COMMANDS:
                locks.enter_context(preflight.lock_home(home, command, "Stop it before you restore."))
            result = restore(backup, catch_up=options["catch_up"], replace=options["replace"])
            preflight.share_settings(home)
        if options["json"]:
            self.write_json(asdict(result))
            return
        caught_up = f", and caught up to entry {result.caught_up_to}" if result.caught_up_to else ""
        self.stdout.write(
            f"Restored the record up to entry {result.backup_entries} into {describe_database()}{caught_up}."
        )
        self.stdout.write(f"The record verifies, and entry {result.entry} says that it was restored.")
        if result.replaced_site:
            self.stdout.write(f"A copy of the replaced site is in {result.replaced_site}")
        for warning in result.warnings:
            self.stdout.write(f"- {warning}")
