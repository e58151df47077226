"""Compilation of Verilog and a C++ harness to a shared library, cached by their contents.

Verilator's own makefile recompiles its runtime and headers for every design, which takes 90 % of
a small design's build time. Here both are compiled once.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock

from hwgen_common.tools import find_tool, get_cache_directory, run_tool
from hwgen_sim.sources import create_verilator_rules, parse_modules

_VERILATOR_OPTIONS = (
    *("--cc", "--prefix", "Vtop", "--Mdir", ".", "--no-timing", "--no-decoration"),
    *("--x-assign", "0", "--x-initial", "0", "-Wno-fatal", "-Wno-lint", "-Wno-style"),
    "-fno-dfg",  # that pass optimises across ports, so instances would no longer share their code
    # g++'s time is superlinear in the length of a function.
    *("--output-split-cfuncs", "500", "--output-groups", "0"),
)
# Without unique symbols, the libraries of two designs share no state in one process.
_CXX_OPTIONS = ("-std=gnu++17", "-w", "-fPIC", "-fno-gnu-unique", "-fno-semantic-interposition")
_HEADERS = ("verilated.h", "svdpi.h", "cstring", "random", "vector")
_RUNTIME_SOURCES = ("verilated.cpp", "verilated_threads.cpp", "verilated_dpi.cpp")
# Larger C++ is split into several translation units, to use every core and bound g++'s memory.
_MAX_UNIT_BYTES = 2 << 20
_CACHE_EXPIRY_SECONDS = 30 * 24 * 3600

CacheKey = Sequence[str | bytes]


def compile_library(
    sources: Sequence[Path],
    top: str,
    harness: Path,
    *,
    defines: Sequence[str] = (),
    optimise: bool = True,
    waves: bool = False,
    writable_state: bool = False,
) -> ctypes.CDLL:
    """Compile and load `harness`, which sees `top` as the class `Vtop` of "Vtop.h".

    `waves` enables tracing and sets the macro HWGEN_WAVES. `writable_state` lets the harness find
    and write every register and memory by name.
    """
    options = [*_VERILATOR_OPTIONS, "--top-module", top, *(f"-D{name}" for name in defines)]
    options += ["--trace"] if waves else []
    texts = [path.read_text(errors="replace") for path in sources]
    rules = create_verilator_rules(parse_modules(texts), top, writable_state=writable_state)
    files = {"rules.vlt": rules}
    files |= {f"source{index}_{path.name}": texts[index] for index, path in enumerate(sources)}
    key: list[str | bytes] = [*options, *files, *files.values(), harness.read_bytes()]
    level = "-O1" if optimise or _get_cache_path([*key, "-O1"]).exists() else "-O0"

    def build(directory: Path) -> None:
        # Verilator expands `$` in a path, so it reads copies with plain names.
        for name, text in files.items():
            (directory / name).write_text(text)
        shutil.copy(harness, directory / "harness.cpp")
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            runtime = _RUNTIME_SOURCES + ("verilated_vcd_c.cpp",) * waves
            objects = [pool.submit(_compile_runtime_object, name) for name in runtime]
            run_tool("verilator", [*options, *files], cwd=directory)
            objects += [
                pool.submit(_compile_unit, unit, unit_level, waves)
                for unit, unit_level in _group_into_units(directory, level)
            ]
            paths = [future.result() for future in objects]
        run_tool("g++", ["-shared", "-pthread", *paths, "-o", directory / "output"])

    return ctypes.CDLL(str(_get_or_build([*key, level], build)))


def _group_into_units(directory: Path, level: str) -> list[tuple[list[Path], str]]:
    """Return the C++ files in groups that compile as one, each with its optimisation level."""
    files = [*sorted(directory.glob("Vtop*.cpp")), directory / "harness.cpp"]
    groups: dict[str, list[list[Path]]] = {}
    for file in files:
        # Verilator's `__Slow` files run only at start-up.
        units = groups.setdefault("-O0" if file.stem.endswith("__Slow") else level, [[]])
        if sum(member.stat().st_size for member in units[-1]) > _MAX_UNIT_BYTES:
            units.append([])
        units[-1].append(file)
    return [(unit, name) for name in sorted(groups, reverse=True) for unit in groups[name]]


def _compile_unit(files: list[Path], level: str, waves: bool) -> Path:
    unit = files[0].with_suffix(".unit.cpp")
    unit.write_text(_format_includes(file.name for file in files))
    header = _precompile_header(level).with_suffix("")
    options = [*_get_cxx_options(level), f"-DHWGEN_WAVES={waves:d}", "-include", str(header)]
    run_tool("g++", [*options, "-c", unit.name], cwd=unit.parent)
    return unit.with_suffix(".o")


def _precompile_header(level: str) -> Path:
    def build(directory: Path) -> None:
        (directory / "all.h").write_text(_format_includes(_HEADERS))
        run_tool("g++", [*_get_cxx_options(level), "all.h", "-o", "output"], cwd=directory)

    return _get_or_build([*_HEADERS, level], build, ".gch")


def _compile_runtime_object(name: str) -> Path:
    def build(directory: Path) -> None:
        source = _find_include_directory() / name
        run_tool("g++", [*_get_cxx_options("-O1"), "-c", source, "-o", "output"], cwd=directory)

    return _get_or_build([name], build, ".o")


def _format_includes(names: Iterable[str]) -> str:
    return "".join(f'#include "{name}"\n' for name in names)


def _get_cxx_options(level: str) -> list[str]:
    include = _find_include_directory()
    return [*_CXX_OPTIONS, level, f"-I{include}", f"-I{include / 'vltstd'}"]


@functools.cache
def _find_include_directory() -> Path:
    return Path(run_tool("verilator", ["--getenv", "VERILATOR_ROOT"]).strip()) / "include"


def _get_cache_path(key: CacheKey, suffix: str = ".so") -> Path:
    digest = hashlib.sha256()
    tools = [find_tool(name) for name in ("verilator", "g++")]
    versions = [f"{tool.version} {tool.path.stat().st_size}" for tool in tools]
    for part in (*versions, *_CXX_OPTIONS, *key):
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return get_cache_directory() / "compiled" / f"{digest.hexdigest()[:32]}{suffix}"


def _get_or_build(key: CacheKey, build: Callable[[Path], None], suffix: str = ".so") -> Path:
    """Return the cached file for `key`. On a miss, `build` writes it as `output` in a directory."""
    path = _get_cache_path(key, suffix)
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
                build(Path(temporary_directory))
                Path(temporary_directory, "output").replace(path)
            _remove_expired_entries(path.parent)
        path.touch()
    return path


def _remove_expired_entries(cache_directory: Path) -> None:
    for entry in cache_directory.glob("*.*"):
        with contextlib.suppress(FileNotFoundError):  # another process removed it first
            if time.time() - entry.stat().st_mtime > _CACHE_EXPIRY_SECONDS:
                entry.unlink()
