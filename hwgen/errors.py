"""The one exception that callers of `hwgen` catch."""

from hwgen_common.errors import HwgenError

__all__ = ["HwgenError"]
