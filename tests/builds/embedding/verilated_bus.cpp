// The driver's bus on a Verilated core.
#include <cstdint>
#include <cstring>

#include "Vtop.h"

namespace {

Vtop* core;
constexpr int TIMEOUT_CYCLES = 1000000;

void settle() { core->clk = 0, core->eval(); }
void tick() { core->clk = 1, core->eval(), settle(); }

}  // namespace

extern "C" {

uint32_t bus_read(void*, uint32_t offset) {
    core->s_axil_araddr = offset;
    for (core->s_axil_arvalid = 1, settle(); !core->s_axil_arready;) tick();
    for (tick(), core->s_axil_arvalid = 0, settle(); !core->s_axil_rvalid;) tick();
    const uint32_t value = core->s_axil_rdata;
    tick();
    return value;
}

void bus_write(void*, uint32_t offset, uint32_t value) {
    core->s_axil_awaddr = offset, core->s_axil_wdata = value;
    for (core->s_axil_awvalid = core->s_axil_wvalid = 1, settle(); !core->s_axil_awready;) tick();
    for (tick(), core->s_axil_awvalid = core->s_axil_wvalid = 0, settle(); !core->s_axil_bvalid;) tick();
    tick();
}

int bus_exchange(void*, const uint8_t* sample, size_t sample_bytes, uint8_t* result, size_t result_bytes) {
    constexpr size_t beat_bytes = sizeof core->s_axis_tdata;
    for (size_t sent = 0, received = 0, cycle = 0; sent < sample_bytes || received < result_bytes; tick()) {
        if (++cycle > TIMEOUT_CYCLES) return 1;
        core->s_axis_tvalid = sent < sample_bytes;
        if (core->s_axis_tvalid) std::memcpy(&core->s_axis_tdata, sample + sent, beat_bytes);
        settle();
        if (core->s_axis_tvalid && core->s_axis_tready) sent += beat_bytes;
        if (core->m_axis_tvalid) std::memcpy(result + received, &core->m_axis_tdata, beat_bytes);
        if (core->m_axis_tvalid) received += beat_bytes;
    }
    core->s_axis_tvalid = 0;
    return 0;
}

void bus_open() {
    core = new Vtop(new VerilatedContext);
    core->s_axil_wstrb = 0xf;
    core->s_axil_bready = core->s_axil_rready = core->m_axis_tready = core->rst = 1;
    for (int cycle = 0; cycle < 8; cycle++) settle(), tick();
    core->rst = 0;
}
}
