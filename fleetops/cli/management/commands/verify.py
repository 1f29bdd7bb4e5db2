"""`fleetops verify` checks a record's signatures and hashes."""

from argparse import ArgumentParser
from dataclasses import asdict
from typing import Any

from fleetops.cli import base
from fleetops.record import manifest
from fleetops.record.verify import VerificationError, verify


class Command(base.Command):
    help = "Check every signature and hash of a record, and an export's pages. It needs no local site."
    example = 'verify https://fleet.example.org --since "$(cat kept/HEAD)"'

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("location", metavar="DIR_OR_URL", help="a site, an export or a mirror")
        parser.add_argument("--since", metavar="HASH", help="a saved head that the record must still contain")
        parser.add_argument("--require-pages", action="store_true", help="fail if pages cannot be checked")
        base.add_json(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            found = verify(options["location"], options["since"], require_pages=options["require_pages"])
        except VerificationError as invalid:
            if options["json"]:
                self.write_json({"ok": False, "entry": invalid.seq, "fault": str(invalid)})
            raise
        if options["json"]:
            self.write_json({"ok": True, **asdict(found)})
            return
        self.stdout.write(f"{found}, in the record {found.log}.")
        self.stdout.write(
            f"Signed by their authors too: {found.signed_by_authors}. "
            f"Withheld or redacted: {found.without_body}."
        )
        if found.pages is not None:
            self.stdout.write(
                f"All {found.pages} pages and other files in {manifest.FILE} are as the site signed them."
            )
        if found.since:
            self.stdout.write(f"Your saved head is entry {found.since}, and nothing before it has changed.")
        for omission in found.not_checked:
            self.stdout.write(f"Not checked: {omission}")
        self.stdout.write(f"Keep this head: {found.entries} {found.head}")
