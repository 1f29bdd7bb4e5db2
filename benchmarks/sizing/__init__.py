"""The simulator, the scaling rule and advice."""
