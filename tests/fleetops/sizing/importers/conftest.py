import pytest

from fleetops.sizing.importers import Hints, read_traffic


@pytest.fixture
def read(tmp_path):
    """Saves each text or bytes as a file, named 1.csv and so on, and reads them together."""

    def saved_and_read(*contents, **hints):
        paths = [tmp_path / f"{number}.csv" for number in range(1, len(contents) + 1)]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_traffic(paths, Hints(**hints))

    return saved_and_read


@pytest.fixture
def small_sample(monkeypatch):
    """So that most of a small file lies beyond the rows that decide its layout, as a large one's do."""
    monkeypatch.setattr("fleetops.sizing.importers.table.SAMPLE_ROWS", 20)
