// Clocks a bench whose channels are queues. Python fills and empties them between runs.
#include <array>
#include <cstring>
#include <deque>
#include <random>
#include <string>

#include "Vtop.h"
#include "svdpi.h"

using Record = std::array<uint32_t, 20>;  // the last word is the cycle of the transfer

struct Bench {
    VerilatedContext context;
    Vtop top{&context};
    std::deque<Record> queues[24];
    int64_t credits[24] = {};
    std::minstd_rand random;
    int stall_percent = 0, handshake_violations = 0;
    // Half periods in a common unit, and the time left to the core's next edge.
    int link_half = 1, core_half = 0, core_countdown = 0;
    uint32_t cycle = 0;

    bool should_stall() { return random() % 100 < stall_percent; }
};

static thread_local Bench* active_bench;

extern "C" {
int hwgen_probe(int, int word) { return word; }
void report_handshake_violation() { active_bench->handshake_violations++; }
void set_half_periods(int link, int core) { active_bench->link_half = link, active_bench->core_half = core; }
svBit has_credit(int queue) { return active_bench->credits[queue] > 0 && !active_bench->should_stall(); }

svBit pop_record(int queue, svBitVecVal* data) {
    auto& records = active_bench->queues[queue];
    if (records.empty() || active_bench->should_stall()) return 0;
    std::memcpy(data, &records.front(), sizeof(Record) - 4);
    records.pop_front();
    return 1;
}

void push_record(int queue, const svBitVecVal* data) {
    Record& record = active_bench->queues[queue].emplace_back();
    std::memcpy(&record, data, sizeof(Record) - 4);
    record.back() = active_bench->cycle;
    active_bench->credits[queue]--;
}

Bench* bench_open(const char* memories, int stall_percent) {
    Bench* bench = new Bench;
    const char* arguments[] = {"bench", memories};
    bench->context.commandArgs(2, arguments);
    bench->stall_percent = stall_percent;
    return bench;
}

void bench_close(Bench* bench) { delete bench; }
int bench_handshake_violations(Bench* bench) { return bench->handshake_violations; }
int bench_count(Bench* bench, int queue) { return bench->queues[queue].size(); }
void bench_allow(Bench* bench, int queue, int credits) { bench->credits[queue] = credits; }

void bench_push(Bench* bench, int queue, const Record* records, int count) {
    bench->queues[queue].insert(bench->queues[queue].end(), records, records + count);
}

void bench_pop(Bench* bench, int queue, Record* records) {
    std::copy(bench->queues[queue].begin(), bench->queues[queue].end(), records);
    bench->queues[queue].clear();
}

void bench_run(Bench* bench, int cycles) {
    active_bench = bench;
    Verilated::threadContextp(&bench->context);
    for (int edge = 0; edge < 2 * cycles; edge++) {
        if (bench->core_half && (bench->core_countdown -= bench->link_half) <= 0) {
            bool coincides = bench->core_countdown == 0;
            bench->core_countdown += bench->core_half;
            bench->top.core_clk ^= 1;
            if (!coincides) bench->top.eval();
        }
        bench->top.clk ^= 1;
        bench->top.eval();
        bench->cycle += edge % 2;
    }
}
}
