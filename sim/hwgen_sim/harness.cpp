// Clocks a core and drives its ports. verilator.py calls it and interprets the data.

#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "Vtop.h"
#include "verilated_syms.h"
#if HWGEN_WAVES
#include "verilated_vcd_c.h"
#endif

namespace harness {

// `Outcome` and `Queue` in verilator.py have the same order.
enum Outcome { DONE, PAUSED, TIMEOUT, WRONG_TLAST, UNSTABLE_OUTPUT, ILLEGAL_BURST };
enum Queue { INPUT, OUTPUT, RESULT_CYCLES, FIRST_TAP };

constexpr int REGISTER_TIMEOUT = 1000;
constexpr size_t ROW_BYTES = 28;  // ROW_WORDS of registers.py

using Words = std::vector<uint32_t>;

struct Force {
    Words keep, flip;  // one sample long, or empty
    uint64_t words_seen = 0;
};

// The array of one memory bank in the model, with its stuck cells.
struct FaultyBank {
    uint8_t* cells;
    size_t row_stride;
    const int32_t* written_row;  // -1 unless the last clock edge wrote a row; null in a ROM
    std::vector<uint8_t> stuck_mask, stuck_value;

    void force_row(size_t row) {
        uint8_t* bytes = cells + row * row_stride;
        for (size_t byte = 0, index = row * ROW_BYTES; byte < row_stride; byte++, index++)
            bytes[byte] = (bytes[byte] & ~stuck_mask[index]) | stuck_value[index];
    }
};

// An AXI4 read slave that answers bursts in order, each after a random latency.
struct ExternalMemory {
    enum Response { OKAY = 0, SLVERR = 2, DECERR = 3 };
    struct Burst {
        uint64_t address, beats, start_cycle;
    };
    std::vector<uint8_t> bytes;
    std::deque<Burst> bursts;
    uint64_t min_latency = 0, max_latency = 0;
    double error_rate = 0;
    Burst waiting_request = {};
    bool request_waits = false, beat_offered = false;
};

struct Bench {
    VerilatedContext* context;
    Vtop* core;
#if HWGEN_WAVES
    VerilatedVcdC* waves;
#endif
    std::vector<Words> queues;
    std::vector<Force> forces;
    std::map<std::string, FaultyBank> faulty_banks;
    ExternalMemory memory;
    bool tapping;
    size_t bus_words, result_beats;
    uint32_t stall_threshold;
    std::minstd_rand random;

    uint64_t cycle = 0, idle_cycles = 0, last_probe_cycle = 0, beats_out = 0;
    uint64_t first_probed_cycle = 0;
    size_t words_sent = 0;
    bool offered = false, output_waits = false;
    uint32_t waiting_output[16];
    Outcome violation = DONE;

    bool draw_stall() { return stall_threshold && random() < stall_threshold; }

    void evaluate(bool clock) {
        core->clk = clock;
        core->eval();
#if HWGEN_WAVES
        waves->dump(10 * cycle + 5 * clock);
#endif
    }

    // After this the outputs show what the next rising edge will see.
    void lower_clock() {
        Words& input = queues[INPUT];
        if (!offered && words_sent < input.size() && !draw_stall()) {
            std::memcpy(&core->s_axis_tdata, &input[words_sent], 4 * bus_words);
            offered = true;
        }
        core->s_axis_tvalid = offered;
        core->m_axis_tready = !draw_stall();
        drive_memory_port(core, 0);
        evaluate(false);
    }

    void raise_clock() {
        idle_cycles++;
        if (offered && core->s_axis_tready) {
            words_sent += bus_words;
            offered = false;
            idle_cycles = 0;
        }
        if (!core->rst) check_output();
        sample_memory_port(core, 0);
        evaluate(true);
        for (auto& [name, bank] : faulty_banks)
            if (bank.written_row && *bank.written_row >= 0) bank.force_row(*bank.written_row);
        cycle++;
    }

    // Overload resolution selects the empty forms for a core that has no m_axi port.
    void drive_memory_port(void*, long) {}
    void sample_memory_port(void*, long) {}

    template <class Core>
    auto drive_memory_port(Core* port, int) -> decltype(void(port->m_axi_arready)) {
        port->m_axi_arready = !draw_stall();
        const bool is_due = !memory.bursts.empty() && memory.bursts[0].start_cycle <= cycle;
        if (!memory.beat_offered && is_due && !draw_stall()) {
            const auto& burst = memory.bursts[0];
            const size_t size = sizeof port->m_axi_rdata;
            port->m_axi_rresp = ExternalMemory::OKAY;
            if (burst.address + size > memory.bytes.size())
                port->m_axi_rresp = ExternalMemory::DECERR;
            else if (memory.error_rate && random() < memory.error_rate * random.max())
                port->m_axi_rresp = ExternalMemory::SLVERR;
            if (port->m_axi_rresp)
                std::memset(&port->m_axi_rdata, 0, size);
            else
                std::memcpy(&port->m_axi_rdata, &memory.bytes[burst.address], size);
            port->m_axi_rlast = burst.beats == 1;
            memory.beat_offered = true;
        }
        port->m_axi_rvalid = memory.beat_offered;
    }

    template <class Core>
    auto sample_memory_port(Core* port, int) -> decltype(void(port->m_axi_arready)) {
        if (port->rst) return;
        const uint64_t size = sizeof port->m_axi_rdata;
        if (memory.beat_offered && port->m_axi_rready) {
            memory.beat_offered = false;
            memory.bursts[0].address += size;
            if (!--memory.bursts[0].beats) memory.bursts.pop_front();
        }
        ExternalMemory::Burst request = {port->m_axi_araddr, port->m_axi_arlen + 1ull, 0};
        const auto& waiting = memory.waiting_request;
        if (memory.request_waits && (!port->m_axi_arvalid || request.address != waiting.address ||
                                     request.beats != waiting.beats))
            violation = ILLEGAL_BURST;
        memory.request_waits = port->m_axi_arvalid && !port->m_axi_arready;
        memory.waiting_request = request;
        if (!port->m_axi_arvalid || memory.request_waits) return;
        if (1u << port->m_axi_arsize != size || port->m_axi_arburst != 1 ||
            request.address % size || request.address % 4096 + request.beats * size > 4096)
            violation = ILLEGAL_BURST;
        const uint64_t latency_span = memory.max_latency - memory.min_latency + 1;
        request.start_cycle = cycle + memory.min_latency + random() % latency_span;
        memory.bursts.push_back(request);
    }

    // Null if no memory instance has this name.
    FaultyBank* find_bank(const std::string& name, size_t rows) {
        if (const auto known = faulty_banks.find(name); known != faulty_banks.end())
            return &known->second;
        for (const auto& [path, scope] : *context->scopeNameMap()) {
            const char* separator = std::strrchr(path, '.');
            if (!separator || name != separator + 1) continue;
            const VerilatedVar *cells = scope->varFind("rows"), *row = scope->varFind("written_row");
            if (!cells) continue;
            const std::vector<uint8_t> zeros(rows * ROW_BYTES);
            const auto* written_row = row ? static_cast<int32_t*>(row->datap()) : nullptr;
            auto* bytes = static_cast<uint8_t*>(cells->datap());
            return &(faulty_banks[name] = {bytes, cells->entSize(), written_row, zeros, zeros});
        }
        return nullptr;
    }

    void check_output() {
        const auto* data = reinterpret_cast<const uint32_t*>(&core->m_axis_tdata);
        const bool valid = core->m_axis_tvalid;
        if (output_waits && (!valid || std::memcmp(data, waiting_output, 4 * bus_words)))
            violation = UNSTABLE_OUTPUT;
        output_waits = valid && !core->m_axis_tready;
        if (output_waits) std::memcpy(waiting_output, data, 4 * bus_words);
        if (!valid || output_waits) return;
        for (size_t word = 0; word < bus_words; word++) queues[OUTPUT].push_back(data[word]);
        const bool last = ++beats_out % result_beats == 0;
        if (last != core->m_axis_tlast) violation = WRONG_TLAST;
        if (last) {
            queues[RESULT_CYCLES].push_back(cycle);
            queues[RESULT_CYCLES].push_back(cycle >> 32);
        }
        idle_cycles = 0;
    }
};

// The bench that this thread is clocking, since the probes' DPI call names none.
thread_local Bench* current;

Bench& enter(void* handle) {
    current = static_cast<Bench*>(handle);
    Verilated::threadContextp(current->context);
    return *current;
}

}  // namespace harness

extern "C" {

using namespace harness;

int hwgen_probe(int id, int word) {
    if (current->cycle < current->first_probed_cycle) return word;
    Force& force = current->forces.at(id);
    if (!force.keep.empty()) {
        const size_t index = force.words_seen % force.keep.size();
        word = (word & force.keep[index]) ^ force.flip[index];
    }
    force.words_seen++;
    current->last_probe_cycle = current->cycle;
    if (current->tapping) current->queues[FIRST_TAP + id].push_back(word);
    return word;
}

void* bench_open(const char* mem_plusarg, const char* rows_plusarg, const char* waves,
                 uint64_t result_bytes, uint64_t probes, uint64_t tapping, double stalls,
                 uint64_t seed) {
    Bench& bench = enter(new Bench{new VerilatedContext});
    bench.context->threads(1);
    const char* arguments[] = {"hwgen", mem_plusarg, rows_plusarg};
    bench.context->commandArgs(3, arguments);
    bench.context->traceEverOn(HWGEN_WAVES);
    bench.core = new Vtop(bench.context);
#if HWGEN_WAVES
    bench.core->trace(bench.waves = new VerilatedVcdC, 99);
    bench.waves->set_time_resolution("1ns");
    bench.waves->open(waves);
#endif
    bench.queues.resize(FIRST_TAP + probes);
    bench.forces.resize(probes);
    bench.tapping = tapping;
    bench.bus_words = sizeof bench.core->s_axis_tdata / 4;
    bench.result_beats = result_bytes / sizeof bench.core->m_axis_tdata;
    bench.stall_threshold = stalls * bench.random.max();
    bench.random.seed(seed + 1);
    bench.core->s_axil_wstrb = 0xf;
    bench.core->s_axil_bready = bench.core->s_axil_rready = 1;
    bench.core->rst = 1;
    for (int reset_cycle = 0; reset_cycle < 8; reset_cycle++) bench.lower_clock(), bench.raise_clock();
    bench.core->rst = 0;
    return &bench;
}

void bench_close(void* handle) {
    Bench& bench = enter(handle);
    bench.core->final();
#if HWGEN_WAVES
    bench.waves->close();
    delete bench.waves;
#endif
    delete bench.core;
    delete bench.context;
    delete &bench;
}

// Discard all queued and partial stream transfers, as after a reset of the core.
void bench_clear(void* handle) {
    Bench& bench = enter(handle);
    for (int queue = 0; queue < FIRST_TAP; queue++) bench.queues[queue].clear();
    bench.words_sent = bench.beats_out = bench.idle_cycles = 0;
    bench.offered = bench.output_waits = false;
    bench.violation = DONE;
}

// Discard all that the probes have seen, and what they see in the next `cycles`.
void bench_restart_probes(void* handle, uint64_t cycles) {
    Bench& bench = enter(handle);
    for (size_t queue = FIRST_TAP; queue < bench.queues.size(); queue++) bench.queues[queue].clear();
    for (Force& force : bench.forces) force.words_seen = 0;
    bench.first_probed_cycle = bench.cycle + cycles;
}

void bench_offer(void* handle, const uint32_t* words, uint64_t count) {
    Bench& bench = enter(handle);
    Words& input = bench.queues[INPUT];
    input.erase(input.begin(), input.begin() + bench.words_sent);
    input.insert(input.end(), words, words + count);
    bench.words_sent = bench.idle_cycles = 0;
}

// Run until the input is sent and `queue` holds `words`, but for at most `cycles`.
int bench_run(void* handle, uint64_t queue, uint64_t words, uint64_t cycles, uint64_t timeout) {
    Bench& bench = enter(handle);
    while (!bench.violation) {
        const bool sent = bench.words_sent == bench.queues[INPUT].size();
        if (sent && bench.queues[queue].size() >= words) return DONE;
        if (bench.idle_cycles > timeout) return TIMEOUT;
        if (!cycles--) return PAUSED;
        bench.lower_clock(), bench.raise_clock();
    }
    return bench.violation;
}

uint64_t bench_cycle(void* handle) { return enter(handle).cycle; }

uint64_t bench_last_probe_cycle(void* handle) { return enter(handle).last_probe_cycle; }

uint64_t bench_queued(void* handle, uint64_t queue) { return enter(handle).queues[queue].size(); }

void bench_take(void* handle, uint64_t queue, uint32_t* words, uint64_t count) {
    Words& source = enter(handle).queues[queue];
    std::memcpy(words, source.data(), 4 * count);
    source.erase(source.begin(), source.begin() + count);
}

void bench_force(void* handle, uint64_t probe, const uint32_t* keep, const uint32_t* flip,
                 uint64_t count) {
    Force& force = enter(handle).forces[probe];
    force.keep.assign(keep, keep + count);
    force.flip.assign(flip, flip + count);
}

// Each array has ROW_BYTES for each of the bank's rows. Returns 0 if the bank does not exist.
int bench_inject(void* handle, const char* name, uint64_t rows, const uint8_t* stuck_mask,
                 const uint8_t* stuck_value, const uint8_t* upsets) {
    FaultyBank* bank = enter(handle).find_bank(name, rows);
    for (size_t row = 0; bank && row < rows; row++) {
        for (size_t byte = 0, index = row * ROW_BYTES; byte < bank->row_stride; byte++, index++) {
            bank->cells[row * bank->row_stride + byte] ^= upsets[index];
            bank->stuck_mask[index] |= stuck_mask[index];
            bank->stuck_value[index] &= ~stuck_mask[index];
            bank->stuck_value[index] |= stuck_value[index] & stuck_mask[index];
        }
        bank->force_row(row);
    }
    return bank != nullptr;
}

void bench_write_memory(void* handle, const uint8_t* bytes, uint64_t count) {
    enter(handle).memory.bytes.assign(bytes, bytes + count);
}

void bench_configure_memory(void* handle, uint64_t min_latency, uint64_t max_latency,
                            const double* error_rate) {
    ExternalMemory& memory = enter(handle).memory;
    memory.min_latency = min_latency;
    memory.max_latency = max_latency;
    memory.error_rate = *error_rate;
}

int bench_write(void* handle, const uint32_t* offsets, const uint32_t* values, uint64_t count) {
    Bench& bench = enter(handle);
    Vtop& core = *bench.core;
    for (uint64_t index = 0; index < count; index++) {
        core.s_axil_awaddr = offsets[index];
        core.s_axil_wdata = values[index];
        core.s_axil_awvalid = core.s_axil_wvalid = 1;
        for (int waited = 0, answered = 0; !answered; waited++) {
            if (waited > REGISTER_TIMEOUT) return TIMEOUT;
            bench.lower_clock();
            const bool address_accepted = core.s_axil_awready, data_accepted = core.s_axil_wready;
            answered = core.s_axil_bvalid;
            bench.raise_clock();
            if (address_accepted) core.s_axil_awvalid = 0;
            if (data_accepted) core.s_axil_wvalid = 0;
        }
    }
    return DONE;
}

int bench_read(void* handle, uint64_t offset, uint32_t* value) {
    Bench& bench = enter(handle);
    Vtop& core = *bench.core;
    core.s_axil_araddr = offset;
    core.s_axil_arvalid = 1;
    for (int waited = 0; waited <= REGISTER_TIMEOUT; waited++) {
        bench.lower_clock();
        const bool accepted = core.s_axil_arready, answered = core.s_axil_rvalid;
        *value = core.s_axil_rdata;
        bench.raise_clock();
        if (accepted) core.s_axil_arvalid = 0;
        if (answered) return DONE;
    }
    return TIMEOUT;
}
}
