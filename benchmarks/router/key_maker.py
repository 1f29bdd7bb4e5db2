"""Creates API keys in the site of FLEETOPS_HOME, each for a user of its own.

For each number that it reads, it creates that many keys and prints them on one line.
"""

import os
import sys
from itertools import count

import django


def main() -> None:
    os.environ["DJANGO_SETTINGS_MODULE"] = "fleetops.settings"
    django.setup()
    from django.db import transaction

    from fleetops.access.keys import create_key
    from fleetops.access.models import Scope, User

    admin, numbers = User.objects.get(is_superuser=True), count()

    def create() -> str:
        user = User.objects.create(username=f"user-{next(numbers)}")
        user.grants.create(scope=Scope.INFER)
        # Checked on every request, and too high to refuse one.
        return create_key(admin, user, [Scope.INFER], limits={"requests_per_minute": 10**9})

    for line in sys.stdin:
        keys: list[str] = []
        while missing := int(line) - len(keys):
            # Short transactions, so that the site can write between them.
            with transaction.atomic():
                keys += [create() for _ in range(min(missing, 100))]
        print(*keys, flush=True)


if __name__ == "__main__":
    main()
