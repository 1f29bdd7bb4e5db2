"""`fleetops doctor`: prints the results of the checks in fleetops/doctor."""

from argparse import ArgumentParser
from dataclasses import asdict
from typing import Any

from django.template.defaultfilters import pluralize

from fleetops.cli import base
from fleetops.doctor.checks import run_checks
from fleetops.doctor.findings import Severity
from fleetops.errors import Refusal


class Command(base.Command):
    help = "Check the site and this host, and give a remedy for each fault. Exit with 1 if any is found."
    example = "doctor --json"

    def add_arguments(self, parser: ArgumentParser) -> None:
        base.add_json(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        styles = {Severity.FAULT: self.style.ERROR, Severity.WARNING: self.style.WARNING}
        findings = []
        for check, finding in run_checks():
            findings.append({"check": check, **asdict(finding)})
            if not options["json"]:
                status = styles.get(finding.status, str)(f"{finding.status:8}")
                self.stdout.write(f"{status} {check:10} {finding.text}")
                if finding.remedy:
                    self.stdout.write(" " * 20 + finding.remedy)
                self.stdout.flush()
        faults = sum(each["status"] == Severity.FAULT for each in findings)
        if options["json"]:
            self.write_json({"ok": not faults, "findings": findings})
        if faults:
            raise Refusal(f"Found {faults} fault{pluralize(faults)}.")
