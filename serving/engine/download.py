"""python -m serving.engine.download RECIPE: puts its model in the hub's cache."""

import sys

from serving.protocol.messages import ReplicaSpec
from serving.system.processes import die_with_parent
from serving.weights import ModelError, folder_of

if __name__ == "__main__":
    die_with_parent()
    try:
        if model := ReplicaSpec.model_validate_json(sys.argv[1]).model:
            folder_of(model)
    except ModelError as error:
        sys.exit(str(error))
