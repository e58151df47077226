// Snapshots and bit flips. upsets.py appends this file to harness.cpp, and calls it.

#include <string_view>

#include "Vtop__Syms.h"

namespace harness {

// A register, or a memory with one entry per row.
struct Variable {
    uint8_t* bytes;
    size_t row_stride, size;
    bool is_digested;
};

// Verilator keeps all of a model's signals in its symbol table, whose pointers never change.
struct Snapshot {
    std::vector<uint8_t> symbols;
    Bench bench;
};

struct UpsetState {
    std::vector<Variable> variables;
    std::map<uint64_t, Snapshot> snapshots;
    std::string digest_input;
};

UpsetState& get_upset_state(void* state) { return *static_cast<UpsetState*>(state); }

uint8_t* get_symbols(Bench& bench) { return reinterpret_cast<uint8_t*>(bench.core->rootp->vlSymsp); }

}  // namespace harness

extern "C" {

void* bench_open_upsets(void*) { return new UpsetState; }

void bench_close_upsets(void*, void* state) { delete static_cast<UpsetState*>(state); }

// Gives the variable the next index. Returns 0 if the model has no such variable.
int bench_add_variable(void* handle, void* state, const char* path, const char* name,
                       uint64_t is_digested) {
    const VerilatedScope* scope = enter(handle).context->scopeFind(path);
    const VerilatedVar* variable = scope ? scope->varFind(name) : nullptr;
    if (!variable) return 0;
    auto* bytes = static_cast<uint8_t*>(variable->datap());
    get_upset_state(state).variables.push_back(
        {bytes, variable->entSize(), variable->totalSize(), is_digested != 0});
    return 1;
}

void bench_flip_bit(void*, void* state, uint64_t index, uint64_t row, uint64_t bit) {
    const Variable& variable = get_upset_state(state).variables[index];
    variable.bytes[row * variable.row_stride + bit / 8] ^= 1 << bit % 8;
}

// From now on the bit has `value` after every clock edge.
void bench_stick_bit(void* handle, void* state, uint64_t index, uint64_t row, uint64_t bit,
                     uint64_t value) {
    static const int32_t first_row = 0;
    const Variable& variable = get_upset_state(state).variables[index];
    uint8_t* byte = variable.bytes + row * variable.row_stride + bit / 8;
    const uint8_t mask = 1 << bit % 8, stuck_value = mask * value;
    auto& banks = enter(handle).faulty_banks;
    banks[std::to_string(banks.size())] = {byte, 1, &first_row, {mask}, {stuck_value}};
}

void bench_save_snapshot(void* handle, void* state, uint64_t key) {
    Bench& bench = enter(handle);
    Snapshot& snapshot = get_upset_state(state).snapshots[key];
    snapshot.symbols.assign(get_symbols(bench), get_symbols(bench) + sizeof(Vtop__Syms));
    snapshot.bench = bench;
}

void bench_restore_snapshot(void* handle, void* state, uint64_t key) {
    Bench& bench = enter(handle);
    const Snapshot& snapshot = get_upset_state(state).snapshots.at(key);
    std::memcpy(get_symbols(bench), snapshot.symbols.data(), sizeof(Vtop__Syms));
    bench = snapshot.bench;
}

// A hash of the core's state and of the streams' positions.
uint64_t bench_digest_state(void* handle, void* state) {
    const Bench& bench = enter(handle);
    UpsetState& upsets = get_upset_state(state);
    std::string& input = upsets.digest_input;
    input = std::to_string(bench.words_sent) + " " + std::to_string(bench.beats_out);
    for (const Variable& variable : upsets.variables)
        if (variable.is_digested) input.append(reinterpret_cast<char*>(variable.bytes), variable.size);
    return std::hash<std::string_view>{}(input);
}

// Runs `cycles`, or until `words` of output exist. A protocol violation does not stop the clock.
void bench_advance(void* handle, uint64_t cycles, uint64_t words) {
    Bench& bench = enter(handle);
    while (cycles-- && bench.queues[OUTPUT].size() < words) bench.lower_clock(), bench.raise_clock();
}

int bench_has_violation(void* handle) { return enter(handle).violation != DONE; }

void bench_copy_output(void* handle, uint32_t* words, uint64_t count) {
    std::memcpy(words, enter(handle).queues[OUTPUT].data(), 4 * count);
}
}
