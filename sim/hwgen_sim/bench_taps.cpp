// Under cocotb, each probe's words are written to its own file, from the time that the testbench
// creates RECORDING_MARKER of bench_files.py.

#include <unistd.h>

#include <cstdio>
#include <map>
#include <string>

extern "C" int hwgen_probe(int id, int word) {
    static bool is_recording = false;
    is_recording = is_recording || access("recording", F_OK) == 0;
    if (!is_recording) return word;
    static std::map<int, FILE*> files;
    FILE*& file = files[id];
    if (!file) file = std::fopen(("probe" + std::to_string(id) + ".hex").c_str(), "w");
    std::fprintf(file, "%08x\n", word);
    return word;
}
