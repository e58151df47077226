"""The one reader of versioned JSON documents: model headers, manifests and journals."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from hwgen_common.errors import HwgenError, wrap_validation_errors

Document = dict[str, Any]
Migration = Callable[[Document], Document]


class VersionedFormat:
    """`migrations[n]` converts a document of version n + 1 to version n + 2.

    Adding a migration therefore raises `version`. A new field that has a default needs none.
    """

    def __init__(self, migrations: Sequence[Migration] = ()) -> None:
        self._migrations = tuple(migrations)
        self.version = len(self._migrations) + 1

    def parse_document(self, text: str | bytes, source: object) -> Document:
        """Parse JSON `text` and migrate it to `version`. Errors name `source`."""
        with wrap_validation_errors(source):
            document = json.loads(text)
        version = document.get("format_version") if isinstance(document, dict) else None
        if type(version) is not int or not 1 <= version <= self.version:
            raise HwgenError(
                f"{source} has format version {version}, and this hwgen reads versions up to "
                f"{self.version}; upgrade hwgen"
            )
        for migrate in self._migrations[version - 1 :]:
            document = migrate(document)
        return document | {"format_version": self.version}
