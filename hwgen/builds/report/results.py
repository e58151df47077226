"""The results of `verify` and `synth`, as a section of the build report."""

from pathlib import Path

from markupsafe import Markup

from hwgen.builds.results import ResultName, read_result
from hwgen.html import render_section, render_table
from hwgen_common.formats.manifest import Manifest

_METHODS: dict[ResultName, str] = {
    "verify": "simulated",
    "formal": "proved",
    "synth": "synthesised",
}


def render_result_section(build_directory: Path, manifest: Manifest) -> Markup:
    rows = [
        [key.replace("_", " "), value, method]
        for command, method in _METHODS.items()
        for key, value in (read_result(build_directory, manifest, command) or {}).items()
        if isinstance(value, int | float)
    ]
    if not rows:
        return render_section("Results", "“hwgen verify” and “hwgen synth” add their results here.")
    return render_section("Results", render_table(["Quantity", "Value", "Method"], rows))
