"""Running Yosys on one module. Results are cached, so an interrupted synthesis resumes."""

import dataclasses
import hashlib
import inspect
import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from hwgen.builds.synthesis import cells, netlist
from hwgen.builds.synthesis.hierarchy import Modules, list_memory_files, list_used_modules
from hwgen.builds.synthesis.netlist import ModuleSummary, summarize_module
from hwgen_common.files import write_bytes_atomically
from hwgen_common.tools import find_tool, get_cache_directory, run_tool

# The last stage of each flow only checks the netlist and names its cells.
_FLOWS = {
    "xcup": "synth_xilinx -family xcup -uram -flatten -noiopad -noclkbuf -run :check",
    "xc7": "synth_xilinx -family xc7 -flatten -noiopad -noclkbuf -run :check",
    "ecp5": "synth_ecp5 -run :check",
}
FAMILIES = tuple(_FLOWS)
_LUT_ROM_MODULES = "a:rom_style=auto %m"
_ARRIVAL_TIME = re.compile(r"Latest arrival time in '.*' is (\d+)")


def synthesize_module(
    top: str,
    modules: Modules,
    memory_directory: Path,
    family: str,
    finished: Mapping[str, ModuleSummary],
) -> ModuleSummary:
    """Synthesise `top`. The modules in `finished` are black boxes whose summaries are added in."""
    names = list_used_modules(top, modules, finished)
    black_boxes = {name: finished[name] for name in names if name in finished}
    files = {f"{name}.v": modules[name].text for name in names}
    # Yosys runs the `$readmemh` of a bank even if it is a black box.
    for name in (name for name in names if name not in black_boxes or not modules[name].instances):
        files |= {f: (memory_directory / f).read_text() for f in list_memory_files(modules[name])}
    # Templates instantiate AMD's primitives unless this is defined.
    script = ["verilog_defines -DHWGEN_NO_PRIMITIVES"] if family == "ecp5" else []
    script += [f"read_verilog {'-lib' if n in black_boxes else '-defer'} {n}.v" for n in names]
    script += [
        f"hierarchy -top {top}",
        # Alone, a ROM in LUTs is one LUT per column. Among deeper logic, ABC uses up to four.
        f"setattr -mod -set keep_hierarchy 1 {_LUT_ROM_MODULES}",
        f"{_FLOWS[family]} -top {top}",
        "setattr -mod -unset keep_hierarchy",
        "flatten",
        f"json -o netlist.json {top}",
    ]
    # Yosys has no timing for ECP5's memories and multipliers, and `sta` does not terminate there.
    has_timing = family != "ecp5"
    if has_timing:
        script.append(f"tee -q -o timing.txt sta {top}")
    files["script.ys"] = "\n".join(script)

    counting_code = [inspect.getsource(code) for code in (cells, netlist)]
    summaries = {name: dataclasses.asdict(summary) for name, summary in black_boxes.items()}
    key = json.dumps([files, summaries, counting_code, find_tool("yosys").version])
    digest = hashlib.sha256(key.encode()).hexdigest()[:32]
    cache_path = get_cache_directory() / "synthesised" / f"{digest}.json"
    if not cache_path.exists():
        # Copies with plain names keep the user's path out of the script.
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            for name, text in files.items():
                (directory / name).write_text(text)
            run_tool("yosys", ["-q", "script.ys"], cwd=directory)
            module = json.loads((directory / "netlist.json").read_bytes())["modules"][top]
            timing = (directory / "timing.txt").read_text() if has_timing else ""
        arrival = _ARRIVAL_TIME.search(timing)
        summary = summarize_module(module, black_boxes, int(arrival[1]) if arrival else 0)
        text = json.dumps(dataclasses.asdict(summary), sort_keys=True)
        write_bytes_atomically(cache_path, text.encode())
    return ModuleSummary(**json.loads(cache_path.read_bytes()))
