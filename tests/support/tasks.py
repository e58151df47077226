"""Work for the executor's tests, in a module that workers can import."""

import os
import signal
from pathlib import Path

from hwgen.errors import HwgenError


def scale_number(factor, number):
    if number < 0:
        raise HwgenError("a negative number")
    return {"value": (factor * number,), "process": os.getpid()}


def log_and_square(log_path, number):
    """Record the call in `log_path`, and on number 3 kill the process the first time."""
    is_first_call = str(number) not in Path(log_path).read_text().split()
    with Path(log_path).open("a") as file:
        print(number, file=file)
    if number == 3 and is_first_call:
        os.kill(os.getpid(), signal.SIGKILL)
    return number**2
