"""python -m serving.node SETTINGS_AS_JSON, with REDIS_URL set: runs the keeper."""

import asyncio
import logging
import os
import sys

from serving.node.keeper import keep
from serving.node.settings import KeeperSettings


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("serving.node").setLevel(logging.INFO)
    asyncio.run(keep(KeeperSettings.model_validate_json(sys.argv[1]), os.environ["REDIS_URL"]))


if __name__ == "__main__":
    main()
