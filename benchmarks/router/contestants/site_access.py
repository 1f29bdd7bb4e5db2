"""Prints a browser session and API keys for the admin of FLEETOPS_HOME. Its argument is how many keys."""

import json
import os
import sys

import django


def main() -> None:
    # These need Django set up.
    from django.test import Client

    from fleetops.access.keys import create_key
    from fleetops.access.models import User

    admin = User.objects.get()
    (client := Client()).force_login(admin)
    access = {
        "session": client.cookies["sessionid"].value,
        "metrics_key": create_key(admin, admin, ["metrics"]),
        "keys": [create_key(admin, admin, ["infer"]) for _ in range(int(sys.argv[1]))],
    }
    print(json.dumps(access))


if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "fleetops.settings"
    django.setup()
    main()
