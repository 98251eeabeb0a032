#include "quant/block_types.h"
#include "quant/k_types.h"

LC_INLINE void pack_floats(int size, const uint8_t *row, int64_t cols, uint8_t *panel, int lane) {
    for (int64_t i = 0; i < cols; i++)
        memcpy(panel + (i * LC_PANEL + lane) * size, row + i * size, size);
}

static void pack_16_bits(const uint8_t *row, int64_t cols, uint8_t *panel, int lane) {
    pack_floats(2, row, cols, panel, lane);
}

static void pack_32_bits(const uint8_t *row, int64_t cols, uint8_t *panel, int lane) {
    pack_floats(4, row, cols, panel, lane);
}

#define PACKER(name, bits, scaling)                                                                \
    static void pack_##name(const uint8_t *row, int64_t cols, uint8_t *panel, int lane) {          \
        lc_pack_units((lc_format){bits, scaling}, read_##name, row, cols, panel, lane);            \
    }
LC_QUANTIZED_TYPES(PACKER)

#define ROW(name, bits, scaling) {LC_##name, #name, {bits, scaling}, pack_##name},
static const lc_type TYPES[] = {{LC_F32, "F32", {32, LC_FLOATS}, pack_32_bits},
                                {LC_F16, "F16", {16, LC_FLOATS}, pack_16_bits},
                                {LC_BF16, "BF16", {16, LC_FLOATS}, pack_16_bits},
                                LC_QUANTIZED_TYPES(ROW)};

const lc_type *lc_type_find(int id) {
    for (int i = 0; i < LC_COUNT(TYPES); i++)
        if (TYPES[i].id == id) return &TYPES[i];
    return NULL;
}

int lc_packed_type(int index) {
    return index >= 0 && index < LC_COUNT(TYPES) ? TYPES[index].id : -1;
}
