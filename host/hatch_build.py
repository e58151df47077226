"""Adds the parts of the repository outside `host/` to the sdist and the wheel of hwgen-host."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# By their paths in the repository, and in the distribution.
SHARED_SOURCES = {"hwgen": "hwgen", "boards": "hwgen_boards"}
LICENSE = "LICENSE"


class SharedSourcesHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        is_sdist = (root / "PKG-INFO").exists()
        for source, target in SHARED_SOURCES.items():
            path = root / target if is_sdist else root.parent / source
            build_data["force_include"][str(path)] = target
        license_path = (root if is_sdist else root.parent) / LICENSE
        license_target = LICENSE if self.target_name == "sdist" else f"hwgen_host/{LICENSE}"
        build_data["force_include"][str(license_path)] = license_target
