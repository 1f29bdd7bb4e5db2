"""Reads users' traffic files into a Trace."""

from fleetops.sizing.importers.files import read_traffic
from fleetops.sizing.importers.hints import Hints

__all__ = ["Hints", "read_traffic"]
