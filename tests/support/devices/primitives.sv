// The vendors' primitives, with the ports that the wrappers use. A test checks the wrappers
// against Yosys's lists of the full ones.
import "DPI-C" function void set_half_periods(input int link, input int core);

module BUFG (input I, output O);
    assign O = I;
endmodule

module IBUFDS_GTE2 (input I, IB, CEB, output O, ODIV2);
endmodule

module IBUFDS_GTE4 #(REFCLK_HROW_CK_SEL = 0) (input I, IB, CEB, output O, ODIV2);
endmodule

`define MMCM(NAME) \
module NAME #(real CLKIN1_PERIOD, CLKFBOUT_MULT_F, CLKOUT0_DIVIDE_F, int DIVCLK_DIVIDE) ( \
    input CLKIN1, CLKFBIN, PWRDWN, RST, output CLKFBOUT, CLKOUT0, LOCKED \
); \
    initial set_half_periods($rtoi(CLKFBOUT_MULT_F), DIVCLK_DIVIDE * $rtoi(CLKOUT0_DIVIDE_F)); \
    bit [19:0] locking; \
    always @(posedge CLKIN1) locking <= RST || PWRDWN ? 0 : {locking[18:0], 1'b1}; \
    assign LOCKED = locking[19]; \
    assign CLKOUT0 = bench.core_clk; \
endmodule
`MMCM(MMCME2_BASE)
`MMCM(MMCME4_BASE)

// The bench's clock already has the PLL's frequency.
module EHXPLLL #(CLKI_DIV, CLKFB_DIV, CLKOP_DIV, CLKOP_CPHASE, CLKOP_ENABLE, FEEDBK_PATH) (
    input CLKI, CLKFB, RST, STDBY, PHASESEL0, PHASESEL1, PHASEDIR, PHASESTEP, PHASELOADREG,
    input PLLWAKESYNC, ENCLKOP,
    output CLKOP, LOCK
);
    assign CLKOP = CLKI;
    assign LOCK = bench.rst_n;
endmodule
