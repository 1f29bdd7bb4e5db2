"""The controller, which makes the running replicas match the decision in force."""
