import json
import os
import sys
from contextlib import suppress
from importlib.metadata import version

from django.core.management import execute_from_command_line

from fleetops.errors import Refusal
from fleetops.home import Home
from serving.weights import ModelError

USAGE = """\
usage: fleetops COMMAND [options]

  up              run a whole site on this host
  demo            show the whole loop, in ten minutes and a throwaway home
  node            join this host to a site; list or drain nodes
  status          show the fleets and their replicas
  replica         drain, restart or eject one replica
  fleet           add, set, list or remove fleets
  advise          say how many replicas a fleet, or a file of traffic, needs
  decide          log a decision, which resizes a fleet
  outcome         say how a decision turned out
  import          add traffic from files to a fleet's history
  profile         measure what one replica can do
  replay          send a trace's requests to a fleet
  lesson          publish what you learned about a fleet
  reply, correct  answer or correct an entry
  release         publish withheld entries
  redact          delete an entry's body
  export          write the record as a static site
  verify          check a record, in a folder or at an address
  signer          add, retire or rotate the keys that sign entries
  user, group     add, list, disable or remove users; put them in groups
  grant, revoke   give or take away a scope
  key             create, list, throttle, pause or revoke API keys
  audit           show the latest logins, grants, keys and operations
  changepassword  set a user's password

`fleetops COMMAND --help` has the options and an example; `fleetops help` lists Django's commands too."""


def main() -> None:
    arguments = sys.argv[1:]
    if arguments in ([], ["-h"], ["--help"]):
        print(USAGE)
        return
    if arguments in (["--version"], ["version"]):
        print(version("fleetops"))
        return
    os.environ["DJANGO_SETTINGS_MODULE"] = "fleetops.settings"
    if arguments[0] != "up":
        _use_settings_of_last_up()
    try:
        execute_from_command_line(["fleetops", *arguments])
    except (Refusal, ModelError) as refusal:
        sys.exit(f"fleetops: {refusal}")
    except BrokenPipeError:
        # Its reader, such as head, has had enough. Python would complain again as it flushes.
        os._exit(141)
    except EOFError:
        sys.exit("fleetops: The input ended before the question was answered. Run this in a terminal.")
    except KeyboardInterrupt:
        print(file=sys.stderr, flush=True)
        # Not sys.exit, which would wait for a download's threads to finish.
        os._exit(130)


def _use_settings_of_last_up() -> None:
    with suppress(OSError, ValueError):
        for name, value in json.loads(Home.from_environment().last_settings.read_text()).items():
            os.environ.setdefault(name, value)
