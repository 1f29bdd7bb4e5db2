"""Every target, by name."""

from benchmarks.fuzzing import bodies, flags, importers, signatures, streams

TARGETS = streams.TARGETS | bodies.TARGETS | signatures.TARGETS | importers.TARGETS | flags.TARGETS
