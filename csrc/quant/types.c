// The table of tensor types.
#include <stdlib.h>

#include "quant/k_types.h"

#define PACKER(name)                                                                               \
    static void pack_##name(__attribute__((unused)) const lc_type *type, const uint8_t *row,       \
                            int64_t cols, uint8_t *panel, int lane)

LC_INLINE void interleave(int size, const uint8_t *row, int64_t count, uint8_t *panel, int lane) {
    for (int64_t i = 0; i < count; i++)
        memcpy(panel + (i * LC_PANEL + lane) * size, row + i * size, size);
}

PACKER(16_bits) { interleave(2, row, cols, panel, lane); }

PACKER(32_bits) { interleave(4, row, cols, panel, lane); }

PACKER(opaque) {
    const int size = lc_unit_bytes(type->format), odd = size % 4;
    for (int64_t left = cols / lc_unit_length(type->format); left > 0; left--) {
        interleave(1, row, odd, panel, lane);
        interleave(4, row + odd, size / 4, panel + odd * LC_PANEL, lane);
        row += size;
        panel += size * LC_PANEL;
    }
}

#define TUNED_FUNCTION(name, number, bits, scaling, nonlinear)                                     \
    PACKER(name) {                                                                                 \
        lc_pack_units(LC_FORMAT(bits, scaling, nonlinear), read_##name, row, cols, panel, lane);   \
    }
LC_TUNED_TYPES(TUNED_FUNCTION)

#define FLOAT_ROW(name, bits)                                                                      \
    {LC_##name, #name, {bits, LC_FLOATS, false, 0, 0}, pack_##bits##_bits, 0},
#define TUNED_ROW(name, number, bits, scaling, nonlinear)                                          \
    {number, #name, {bits, scaling, nonlinear, 0, 0}, pack_##name, 0},
#define OPAQUE_ROW(name, number, length, bytes, entries)                                           \
    {number, #name, {0, LC_OPAQUE, false, length, bytes}, pack_opaque, 2 * entries},
#define FLOAT_TYPES(X) X(F32, 32) X(F16, 16) X(BF16, 16)
static const lc_type TYPES[] = {FLOAT_TYPES(FLOAT_ROW) LC_TUNED_TYPES(TUNED_ROW)
                                    LC_OPAQUE_TYPES(OPAQUE_ROW)};

// Each type's codebook is set once, and kept until the process ends.
static _Atomic(uint16_t *) codebooks[LC_COUNT(TYPES)];

const lc_type *lc_type_find(int id) {
    for (int i = 0; i < LC_COUNT(TYPES); i++)
        if (TYPES[i].id == id) return &TYPES[i];
    return NULL;
}

const char *lc_packed_type(int index, lc_type_info *info) {
    if (index < 0 || index >= LC_COUNT(TYPES)) return NULL;
    const lc_type *type = &TYPES[index];
    *info = (lc_type_info){type->id, lc_unit_length(type->format), lc_unit_bytes(type->format),
                           type->codebook_size,
                           type->format.scaling != LC_OPAQUE && !lc_has_exponents(type->format)};
    return type->name;
}

const uint16_t *lc_type_codebook(const lc_type *type) {
    return atomic_load(&codebooks[type - TYPES]);
}

lc_status lc_set_codebook(int id, lc_span entries) {
    const lc_type *type = lc_type_find(id);
    if (!type || !entries.size || entries.size != type->codebook_size)
        return lc_fail(LC_BAD_ARGUMENT, "this is not the codebook of tensor type %d", id);
    uint16_t *copy = lc_allocate(1, entries.size), *none = NULL;
    if (!copy) return lc_fail_memory();
    memcpy(copy, entries.data, entries.size);
    if (!atomic_compare_exchange_strong(&codebooks[type - TYPES], &none, copy)) free(copy);
    return LC_OK;
}
