"""A process that logs decisions and rotates the site's key, and kills itself after its Nth SQL statement."""

import os
import signal
import sys
from contextlib import suppress
from itertools import count

import django


def main():
    from django.db import connection

    from fleetops.access.users import only_admin
    from fleetops.errors import Refusal
    from fleetops.fleets.decisions import OutdatedDraft, decide
    from fleetops.fleets.models import Fleet
    from fleetops.fleets.proposals import Proposal
    from fleetops.record.signers import rotate_site_key

    statements = count()

    def crash_after_nth(execute, *arguments):
        result = execute(*arguments)
        if next(statements) == int(sys.argv[1]):
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    admin, fleet = only_admin(), Fleet.objects.get()
    with connection.execute_wrapper(crash_after_nth):
        for turn in count():
            with suppress(OutdatedDraft):
                print(decide(admin, fleet, Proposal(turn % 3, "Again")).entry.digest, flush=True)
            try:
                print(rotate_site_key(admin).digest, flush=True)
            except Refusal as refusal:
                if "Another key rotation" not in str(refusal):
                    raise


if __name__ == "__main__":
    django.setup()
    main()
