"""Runs and inspects `fleetops` commands in the test's own process."""

import io
import os
import shlex
from urllib.parse import urlsplit

from django.core.management import call_command, get_commands, load_command_class
from django.db import connection

from fleetops.cli.base import subcommands_of


def run(line):
    call_command(*shlex.split(line), stdout=(output := io.StringIO()))
    return output.getvalue()


def command_names():
    return sorted(name for name, app in get_commands().items() if app == "fleetops.cli")


def parsers():
    """Yields the name and the parser of each command and subcommand."""
    for name in command_names():
        yield name, (parser := load_command_class("fleetops.cli", name).create_parser("fleetops", name))
        yield from ((f"{name} {action}", own) for action, own in subcommands_of(parser).items())


def database_url():
    """The URL of the test database, for another process to use."""
    name = connection.settings_dict["NAME"]
    if connection.vendor == "sqlite":
        return f"sqlite:///{name}"
    return urlsplit(os.environ["DATABASE_URL"])._replace(path=f"/{name}").geturl()
