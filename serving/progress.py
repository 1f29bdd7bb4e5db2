from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from huggingface_hub.utils.tqdm import tqdm

BAR = "  {percentage:3.0f}% |{bar:30}| {n_fmt}B of {total_fmt}B, {rate_fmt}"


@contextmanager
def download_progress() -> Iterator[type[tqdm]]:
    """Of the hub's three bars, shows the one that counts bytes written, also when output goes to a log."""
    with ExitStack() as bars:

        class Progress(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                shown = options.get("name") == "huggingface_hub.snapshot_download" and "unit" in options
                options.update(disable=not shown, mininterval=0.5, bar_format=BAR)
                super().__init__(*args, **options)  # type: ignore[no-untyped-call]
                # The hub leaves its bars open, and so their line unended.
                bars.callback(self.close)

        yield Progress
