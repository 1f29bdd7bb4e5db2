"""A replica, which reads its Launch from standard input; or with `--standby RECIPE`, a standby."""

import os
import sys
import time

from serving.protocol.messages import LaunchConfig, ReplicaSpec
from serving.system import logs, startup
from serving.system.processes import die_with_parent
from serving.weights import ModelError


def main() -> None:
    phase_ends = {"process": time.time()}
    logs.configure()
    # Its threads would not keep to the replica's share of the cores.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # numpy would start threads as it is imported, and does no products here.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # Otherwise asking whether there is a GPU would make CUDA useless to every fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    try:
        if sys.argv[1:2] == ["--standby"]:
            # While it loads, it is deaf to the keeper's socket.
            die_with_parent()
            with startup.loading():
                from serving.engine.standby import run_standby

            launch, loaded = run_standby(ReplicaSpec.model_validate_json(sys.argv[2]), phase_ends)
        else:
            launch, loaded = LaunchConfig.model_validate_json(sys.stdin.read()), None

        with startup.loading():
            from serving.engine.replica import run

        phase_ends.setdefault("imports", time.time())
        run(launch, loaded, phase_ends)
    except ModelError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
