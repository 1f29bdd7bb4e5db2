"""python -m serving.node SETTINGS_AS_JSON, with REDIS_URL set: runs the keeper."""

import asyncio
import os
import sys

from serving import log_lines
from serving.allocator import keep_large_blocks_apart
from serving.node.keeper import keep
from serving.node.settings import KeeperSettings


def main() -> None:
    keep_large_blocks_apart()
    log_lines.configure()
    asyncio.run(keep(KeeperSettings.model_validate_json(sys.argv[1]), os.environ["REDIS_URL"]))


if __name__ == "__main__":
    main()
