"""`fleetops backup` writes the database and the keys to a file."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.template.defaultfilters import filesizeformat

from fleetops.cli import base
from fleetops.storage import backup, temp_files


class Command(base.Command):
    help = "Write the database and the site's signing key to one file. The site may be running."
    example = "backup /mnt/backups/site.fleetops"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", metavar="FILE", help="a new file, or an earlier backup to replace")
        base.add_json(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        base.require_database()
        file = Path(options["file"]).expanduser().absolute()
        written, size = backup.write(file), file.stat().st_size
        for path in temp_files.hidden_backups_in(file.resolve().parent):
            self.stderr.write(f"{temp_files.describe_hidden_backup(path)} Delete it, or rename it.")
        if options["json"]:
            record = {"entries": written.entries, "head": written.head, "log": written.log}
            self.write_json({"file": str(file), "bytes": size, **record, "holds_signing_key": True})
        else:
            self.stdout.write(
                f"Wrote {file}: {filesizeformat(size)}, with the record up to entry {written.entries}.\n"
                "Keep it secret: it contains the site's signing key, upstream keys and withheld entries."
            )
