"""`fleetops export` writes the public record as a static site."""

from argparse import ArgumentParser
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fleetops.cli import base
from fleetops.errors import Refusal
from fleetops.thread.export.writer import export


class Command(base.Command):
    help = "Write the public record as a static site, or bring an earlier export up to date."
    example = "export /var/www/record"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("folder", metavar="DIR")
        parser.add_argument("--repair", action="store_true", help="check and rewrite old files too")
        base.add_json(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        base.require_site()
        if not options["folder"]:
            raise Refusal("The folder's name is empty. Use . for the current folder.")
        folder = Path(options["folder"]).expanduser().absolute()
        result = export(folder, everything=options["repair"])
        if options["json"]:
            self.write_json(asdict(result))
        else:
            self.stdout.write(
                f"Exported the record up to entry {result.entries}. Files written: {result.written}; "
                f"removed: {result.removed}. Open {folder / 'index.html'}"
            )
