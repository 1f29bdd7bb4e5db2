"""Users' traffic files, as a Trace."""

from fleetops.sizing.reading.files import read_traffic
from fleetops.sizing.reading.hints import Hints

__all__ = ["Hints", "read_traffic"]
