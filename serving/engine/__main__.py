import os
import sys

from serving.orders import Launch
from serving.weights import ModelError


def main() -> None:
    # The keeper writes this once it has recorded the process, so an unrecorded replica never runs.
    launch = Launch.model_validate_json(sys.stdin.read())
    # Its threads would not keep to the replica's share of the cores.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    from serving.engine.replica import run

    try:
        run(launch)
    except ModelError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
