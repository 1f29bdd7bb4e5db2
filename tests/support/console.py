"""Runs one `fleetops` command after another in one process, to pay for the imports only once."""

import io
import json
import os
import subprocess
import sys
import traceback
from contextlib import redirect_stderr, redirect_stdout


class Console:
    def __init__(self, environment, folder):
        self.environment = dict(environment)
        # Passed as an argument: tests find a site's processes by FLEETOPS_HOME in their initial environment.
        home = (rest := dict(environment)).pop("FLEETOPS_HOME")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, home], env=rest, cwd=folder, **pipes
        )

    def run(self, arguments):
        print(json.dumps([*map(str, arguments)]), file=self._process.stdin, flush=True)
        return subprocess.CompletedProcess(arguments, *json.loads(self._process.stdout.readline()))

    def close(self):
        with self._process:
            self._process.kill()


def serve(home):
    from fleetops.cli.main import main

    os.environ["FLEETOPS_HOME"] = home
    for line in sys.stdin:
        sys.argv[1:], failed = json.loads(line), False
        with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors:
            try:
                main()
            except (Exception, SystemExit):
                traceback.print_exc()
                failed = True
        print(json.dumps([failed, output.getvalue(), errors.getvalue()]), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
