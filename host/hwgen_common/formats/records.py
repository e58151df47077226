"""The base class and the field types of stored JSON records."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, StringConstraints

# These reach scripts and command lines, so a manifest can hold only plain ones.
Identifier = Annotated[str, StringConstraints(pattern=r"^[A-Za-z][A-Za-z0-9_]*$")]
RelativePath = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]
Hash = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{16}$")]

# The area of one DSP, in LUTs.
LUTS_PER_DSP = 100


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Resources(Record):
    luts: int = 0
    ffs: int = 0
    bram18: int = 0
    urams: int = 0
    dsps: int = 0

    @property
    def area(self) -> int:
        return self.luts + LUTS_PER_DSP * self.dsps
