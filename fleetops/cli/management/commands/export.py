from argparse import ArgumentParser
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fleetops.cli import base
from fleetops.errors import Refusal
from fleetops.thread.export.writer import export


class Command(base.Command):
    help = "Write what a stranger may read as a static site, or bring an earlier export up to date."
    example = "export /var/www/record"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("folder", metavar="DIR")
        parser.add_argument(
            "--repair", action="store_true", help="check every file, and not only what is new"
        )
        base.add_json(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        base.require_site()
        if not options["folder"]:
            raise Refusal("The folder's name is empty. Write . for this one.")
        folder = Path(options["folder"]).expanduser().absolute()
        done = export(folder, everything=options["repair"])
        if options["json"]:
            self.write_json(asdict(done))
        else:
            self.stdout.write(
                f"Exported the record up to entry {done.entries}. Files written: {done.written}; "
                f"removed: {done.removed}. Open {folder / 'index.html'}"
            )
