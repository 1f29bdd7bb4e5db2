import io
import os
import shlex
from urllib.parse import urlsplit

from django.core.management import call_command
from django.db import connection


def run(line):
    call_command(*shlex.split(line), stdout=(output := io.StringIO()))
    return output.getvalue()


def database_url():
    """Of the tests' database, for another process."""
    name = connection.settings_dict["NAME"]
    if connection.vendor == "sqlite":
        return f"sqlite:///{name}"
    return urlsplit(os.environ["DATABASE_URL"])._replace(path=f"/{name}").geturl()
