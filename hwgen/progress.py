"""Progress bars on standard error."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(items: Iterable[Any] | None, label: str, *, total: int | None = None) -> tqdm:
    """A bar that appears after a second of work, and only on a terminal."""
    return tqdm(items, desc=label, total=total, delay=1, disable=None, leave=False)
