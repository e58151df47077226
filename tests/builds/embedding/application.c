/* Reads inputs from standard input, and prints one line of results for each. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "hwgen_driver.h"

void bus_open(void);
uint32_t bus_read(void *, uint32_t);
void bus_write(void *, uint32_t, uint32_t);
int bus_exchange(void *, const uint8_t *, size_t, uint8_t *, size_t);

#define EXPECT(call, expected) \
    if ((call) != (expected)) fprintf(stderr, "%s is not %s\n", #call, #expected), exit(1)

#ifdef LOADED
static void print_fault(void *context, uint32_t bank, uint32_t row, int value, const uint32_t cells[HWGEN_MEMORY_DATA_WORDS])
{
    (void)context;
    printf("fault %" PRIu32 " %" PRIu32 " %d %" PRIu32 "\n", bank, row, value, cells[0]);
}
#endif

int main(void)
{
    static hwgen_device device;
    static hwgen_input input[HWGEN_INPUT_VALUES];
    static hwgen_output output[HWGEN_OUTPUT_VALUES];
    const hwgen_bus bus = {bus_read, bus_write, bus_exchange, NULL};
    bus_open();
    EXPECT(hwgen_init(&device, &bus), HWGEN_OK);
#ifdef LOADED
    uint32_t failed_reads;
    EXPECT(hwgen_infer(&device, input, output), HWGEN_ERROR_NOT_LOADED);
    EXPECT(hwgen_self_test(&device, print_fault, NULL, &failed_reads), HWGEN_OK);
    EXPECT(hwgen_load(&device), failed_reads ? HWGEN_ERROR_READ_BACK : HWGEN_OK);
    if (failed_reads) return 0;
#endif
    for (int count = 0; fread(input, sizeof input, 1, stdin); count++) {
#if defined CLASSIFY
        uint32_t class_index;
        (void)output;
#ifdef STREAMING
        EXPECT(hwgen_classify_step(&device, input, count % 5 == 0, &class_index), HWGEN_OK);
#else
        EXPECT(hwgen_classify(&device, input, &class_index), HWGEN_OK);
#endif
        printf("%" PRIu32 "\n", class_index);
#else
#ifdef STREAMING
        EXPECT(hwgen_step(&device, input, count % 5 == 0, output), HWGEN_OK);
#else
        EXPECT(hwgen_infer(&device, input, output), HWGEN_OK);
#endif
        for (size_t index = 0; index < HWGEN_OUTPUT_VALUES; index++) printf("%lld ", (long long)output[index]);
        printf("\n");
#endif
    }
    EXPECT(hwgen_read_errors(&device).uncorrected, 0);
#ifdef LOADED
    /* One stored bit is inverted. */
    bus_write(NULL, HWGEN_REG_MEMORY_BANK, 0);
    bus_write(NULL, HWGEN_REG_MEMORY_ROW, 0);
    bus_write(NULL, HWGEN_REG_MEMORY_COMMAND, HWGEN_MEMORY_FETCH);
    bus_write(NULL, HWGEN_REG_MEMORY_DATA, bus_read(NULL, HWGEN_REG_MEMORY_DATA) ^ 1);
    bus_write(NULL, HWGEN_REG_MEMORY_ROW, 0);
    bus_write(NULL, HWGEN_REG_MEMORY_COMMAND, HWGEN_MEMORY_STORE);
    for (int poll = 0; poll < 1000 && !hwgen_read_errors(&device).memory_error;) poll++;
    EXPECT(hwgen_infer(&device, input, output), HWGEN_ERROR_MEMORY);
    EXPECT(hwgen_read_errors(&device).uncorrected > 0, 1);
    EXPECT(hwgen_load(&device), HWGEN_OK);
    EXPECT(hwgen_infer(&device, input, output), HWGEN_OK);
    input[1] = HWGEN_INPUT_MAX + 1;
    EXPECT(hwgen_infer(&device, input, output), HWGEN_ERROR_INPUT_RANGE);
#endif
    return 0;
}
