"""The size, the fraction of generated names and the lint result of a model's Verilog.

python benchmarks/rtl_style.py MODEL [--board BOARD] [--target-cycles N]
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import hwgen
from hwgen.builds import writer

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.rtl import lint_verilog


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--board", default="generic")
    parser.add_argument("--target-cycles", type=float)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        mock.patch.object(writer, "write_rtl_files", wraps=writer.write_rtl_files) as write_rtl,
    ):
        directory, start = Path(temporary_directory) / "design", time.process_time()
        hwgen.build(
            options.model, directory, board=options.board, target_cycles=options.target_cycles
        )
        print(f"build            {time.process_time() - start:.1f} CPU s", flush=True)
        sources = sorted(directory.glob("rtl/*.v"))
        print(f"lines            {sum(path.read_text().count(chr(10)) for path in sources):,}")
        modules = [module.syntax for module in write_rtl.call_args.args[1].modules.values()]
        generated_count = sum(len(module.generated_names) for module in modules)
        signal_count = sum(len(module.list_signal_names()) for module in modules)
        print(f"generated names  {generated_count:,} of {signal_count:,}", flush=True)
        messages = lint_verilog(sources, "hwgen_core")
        print(f"lint messages    {len(messages)}", *messages[:10], sep="\n")


if __name__ == "__main__":
    main()
