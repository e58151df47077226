"""Proving the written Verilog sequentially equivalent to Amaranth's own netlist."""

import re
import subprocess
from unittest import mock

import hwgen
from hwgen.builds import writer
from hwgen_common.tools import find_tool, run_tool
from support.networks import wrap_as_model
from support.rtl import write_sources

# Each side is flattened, with its memories as flip-flops. Undefined initial values are 0, as in
# Amaranth's semantics. `wreduce` gives equal multipliers the same structure, which SAT needs.
LOAD_DESIGN = """
hierarchy -top hwgen_core; setattr -mod -unset keep_hierarchy; proc; flatten
setattr -unset keep c:*; opt_expr -keepdc; opt_clean; wreduce -keepdc t:$mul
opt_clean; memory_collect; setundef -zero -params; memory_map
"""
WRITE_AIGER = "dffunmap; setundef -zero -init; techmap; aigmap; write_aiger -zinit"


def build_with_library(network, directory, **options):
    with mock.patch.object(writer, "write_rtl_files", wraps=writer.write_rtl_files) as write_rtl:
        hwgen.build(wrap_as_model(network), directory, **options)
    return write_rtl.call_args.args[1]


def check_equivalence(library, verilog, directory):
    """Return ABC's verdict on the miter of the two cores. Both use the same templates."""
    templates = {name: text for name, text in verilog.items() if name not in library.modules}
    files = {
        name: " ".join(path.name for path in write_sources(directory, texts, suffix))
        for name, texts, suffix in [
            ("verilog", verilog, ".v"),
            ("templates", templates, ".v"),
            ("rtlil", library.rtlil, ".il"),
        ]
    }
    renames = library.modules["hwgen_core"].port_names.items()
    script = f"""
        read_verilog -defer -DHWGEN_NO_PRIMITIVES {files["templates"]}
        read_rtlil {files["rtlil"]}
        {LOAD_DESIGN}
        cd hwgen_core; {"; ".join(f"rename {old} {new}" for old, new in renames if old != new)}; cd
        rename hwgen_core gold; design -stash gold
        read_verilog -defer -DHWGEN_NO_PRIMITIVES {files["verilog"]}
        {LOAD_DESIGN}
        rename hwgen_core gate; design -copy-from gold gold
        miter -equiv -flatten gold gate miter; hierarchy -top miter
        {WRITE_AIGER} miter.aig
    """
    (directory / "equivalence.ys").write_text(script)
    run_tool("yosys", ["-q", "equivalence.ys"], cwd=directory)
    abc = find_tool("yosys").path.resolve().with_name("yosys-abc")
    # The first, circuit-based solver is faster, but only the second finishes on wide parity trees.
    script = "&r miter.aig; &scl; &lcorr -C 1000; &lcorr -c -C 100000; &put; dprove -T 60"
    command = [abc, "-c", script]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True).stdout


def is_proved(verdict):
    return bool(re.search("Networks are equivalent|UNSATISFIABLE", verdict))
