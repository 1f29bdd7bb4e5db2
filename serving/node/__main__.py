"""python -m serving.node NODE SOCKET ROSTER LOG_FOLDER, with REDIS_URL set: runs the keeper."""

import asyncio
import logging
import os
import sys
from pathlib import Path

from serving.node.keeper import KeeperSettings, keep


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    node, socket, roster, log_folder = sys.argv[1:]
    settings = KeeperSettings(node, os.environ["REDIS_URL"], Path(socket), Path(roster), Path(log_folder))
    asyncio.run(keep(settings))


if __name__ == "__main__":
    main()
