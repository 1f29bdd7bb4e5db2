"""Runs a replica, whose LaunchConfig is on standard input.

With `--standby SPEC` it runs a standby instead, and with `--download SPEC` it only downloads the model.
"""

import os
import sys
import time

from serving.protocol.messages import LaunchConfig, ReplicaSpec
from serving.system import logs, startup
from serving.system.processes import die_with_parent
from serving.weights import ModelError, folder_of


def main() -> None:
    phase_ends = {"process": time.time()}
    logs.configure()
    # The tokenizer's threads would exceed the replica's share of the cores.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # numpy would start threads as it is imported, and multiplies no matrices here.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # Otherwise checking for a GPU would initialize CUDA, and no forked replica could then use it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    try:
        if sys.argv[1:2] == ["--download"]:
            die_with_parent()
            if model := ReplicaSpec.model_validate_json(sys.argv[2]).model:
                folder_of(model)
            return
        if sys.argv[1:2] == ["--standby"]:
            # While it loads, it would not notice the node agent's socket closing.
            die_with_parent()
            with startup.gc_paused():
                from serving.engine.standby import run_standby

            launch, loaded = run_standby(ReplicaSpec.model_validate_json(sys.argv[2]), phase_ends)
        else:
            launch, loaded = LaunchConfig.model_validate_json(sys.stdin.read()), None

        with startup.gc_paused():
            from serving.engine.replica import run

        phase_ends.setdefault("imports", time.time())
        run(launch, loaded, phase_ends)
    except ModelError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
