"""Identifiers that are legal and distinct in Verilog, SystemVerilog and VHDL."""

import re
from collections.abc import Container

# IEEE 1076-2019, and the library and package names that the output uses.
_VHDL_WORDS = """
    abs access after alias all and architecture array assert assume assume_guarantee attribute
    begin block body buffer bus case component configuration constant context cover default
    disconnect downto else elsif end entity exit fairness file for force function generate generic
    group guarded if impure in inertial inherit inout is label library linkage literal loop map mod
    nand new next nor not null of on open or others out package parameter port postponed private
    procedure process property protected pure range record register reject release rem report
    restrict restrict_guarantee return rol ror select sequence severity shared signal sla sll sra
    srl strong subtype then to transport type unaffected units until use variable view vmode vprop
    vunit wait when while with xnor xor
    ieee std work rtl std_logic std_logic_vector signed unsigned resize rising_edge shift_left
    shift_right to_integer to_logic to_row mux dont_touch keep keep_hierarchy
"""
# IEEE 1800-2017, its built-in classes, and Icarus Verilog's extensions.
_VERILOG_WORDS = """
    accept_on always always_comb always_ff always_latch assign automatic before bind bins binsof
    bit break buf bufif0 bufif1 byte casex casez cell chandle checker class clocking cmos config
    const constraint continue covergroup coverpoint cross deassign defparam design disable dist do
    edge endcase endchecker endclass endclocking endconfig endfunction endgenerate endgroup
    endinterface endmodule endpackage endprimitive endprogram endproperty endsequence endspecify
    endtable endtask enum event eventually expect export extends extern final first_match foreach
    forever fork forkjoin genvar global highz0 highz1 iff ifnone ignore_bins illegal_bins
    implements implies import incdir include initial input inside instance int integer
    interconnect interface intersect join join_any join_none large let liblist local localparam
    logic longint macromodule matches medium modport module negedge nettype nexttime nmos
    noshowcancelled notif0 notif1 output packed pmos posedge primitive priority program pull0
    pull1 pulldown pullup pulsestyle_ondetect pulsestyle_onevent rand randc randcase randsequence
    rcmos real realtime ref reg reject_on repeat rnmos rpmos rtran rtranif0 rtranif1 s_always
    s_eventually s_nexttime s_until s_until_with scalared shortint shortreal showcancelled small
    soft solve specify specparam static string strong0 strong1 struct super supply0 supply1
    sync_accept_on sync_reject_on table tagged task this throughout time timeprecision timeunit
    tran tranif0 tranif1 tri tri0 tri1 triand trior trireg typedef union unique unique0
    until_with untyped uwire var vectored virtual void wait_order wand weak weak0 weak1 wildcard
    wire within wor
    mailbox semaphore bool wone wreal
"""
RESERVED_WORDS = frozenset((_VHDL_WORDS + _VERILOG_WORDS).split())


def legalize_name(name: str) -> str:
    """Drop the `$<number>` that Amaranth gives a repeated name, and join the words with `_`."""
    words = re.findall(r"[A-Za-z0-9]+", re.sub(r"\$\d+", "", name))
    joined = "_".join(words)
    return joined if joined[:1].isalpha() else f"n{joined}"


def qualify_name(section: str, name: str) -> str:
    return name if name.startswith(section) else f"{section}_{name}"


class NameScope:
    """Allocates identifiers that differ in more than letter case."""

    def __init__(self) -> None:
        self._used_names = set(RESERVED_WORDS)
        self._suffix_counts: dict[str, int] = {}

    def allocate(self, preferred_name: str, excluded: Container[str] = ()) -> str:
        """Return `preferred_name`, with a number appended if it is in use or in `excluded`."""
        name = stem = legalize_name(preferred_name)
        while name.lower() in self._used_names or name in excluded:
            self._suffix_counts[stem] = self._suffix_counts.get(stem, 0) + 1
            name = f"{stem}_{self._suffix_counts[stem]}"
        self._used_names.add(name.lower())
        return name
