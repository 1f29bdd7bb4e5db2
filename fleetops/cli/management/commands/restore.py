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
    help = "Check a backup, and make the site from it, in this home and in the database at DATABASE_URL."
    example = "restore site.fleetops --catch-up https://record.example.org"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", metavar="FILE")
        parser.add_argument(
            "--catch-up", metavar="DIR_OR_URL", help="take the later entries from an export or a mirror"
        )
        parser.add_argument(
            "--replace",
            action="store_true",
            help="overwrite this site, after a backup of it; its later entries are carried over",
        )
        base.add_json(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        home = settings.HOME
        with archive.opened(Path(options["file"]).expanduser()) as backup, ExitStack() as stopped:
            home.create()
            for command in preflight.USERS_OF_THE_DATABASE:
                stopped.enter_context(preflight.sole_use_of(home, command, "Stop it before you restore."))
            done = restore(backup, catch_up=options["catch_up"], replace=options["replace"])
            preflight.share_settings(home)
        if options["json"]:
            self.write_json(asdict(done))
            return
        caught_up = f", and caught up to entry {done.caught_up_to}" if done.caught_up_to else ""
        self.stdout.write(
            f"Restored the record up to entry {done.backup_entries} into {describe_database()}{caught_up}."
        )
        self.stdout.write(f"The record verifies, and entry {done.entry} says that it was restored.")
        if done.replaced_site:
            self.stdout.write(f"The site that was here is in {done.replaced_site}")
        for warning in done.warnings:
            self.stdout.write(f"- {warning}")
