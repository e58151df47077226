"""The size limit and the error conversion that every reader applies."""

import lzma
import tarfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from hwgen_common.errors import HwgenError

MAX_BYTES = 8 << 30

_READ_ERRORS = (
    ValueError,
    EOFError,
    OSError,
    zlib.error,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    SyntaxError,  # Pillow's for a broken chunk, and NumPy's for a broken header
    tokenize.TokenError,
    RuntimeError,  # zipfile's, for a password or an unknown compression
)


@contextmanager
def wrap_read_errors(source: object) -> Iterator[None]:
    """Convert what libraries raise on a damaged file to one line that names `source`."""
    try:
        yield
    except _READ_ERRORS as error:
        raise HwgenError(f"{source} is damaged or has another format: {error}") from error


def check_size(source: object, byte_count: int, hint: str = "use a subset") -> None:
    if byte_count > MAX_BYTES:
        raise HwgenError(
            f"{source} needs {byte_count / 2**30:.1f} GiB of memory, above the limit of "
            f"{MAX_BYTES >> 30}; {hint}"
        )
