// Converting the packed layout back to GGUF's bytes.
//
// Packing only moves bits, and inverts some. So no type needs a writer: packing one bit at a time
// shows where each goes, and restoring runs those moves backwards.
#include <stdlib.h>
#include <string.h>

#include "quant/types.h"

enum { MAX_UNIT_BYTES = 256 };

// One move that packing makes: the bits `mask` of a GGUF block's byte `byte` end up `shift` bits
// higher in the packed unit's byte `offset + lane * stride`.
typedef struct {
    int byte, mask, shift, offset, stride;
} move;

// The moves of one type. `blank` is a packed unit of zeros, and `probed` the same with one bit set.
typedef struct {
    const lc_type *type;
    _Alignas(uint32_t) uint8_t blank[MAX_UNIT_BYTES * LC_PANEL], probed[MAX_UNIT_BYTES * LC_PANEL];
    move moves[MAX_UNIT_BYTES * 8];
    int n_moves;
} bit_map;

// Returns the index of the packed bit that holds the GGUF block's bit `bit`.
static int find_packed_bit(bit_map *t, int bit, int lane) {
    uint8_t block[MAX_UNIT_BYTES] = {0};
    block[bit / 8] = 1 << bit % 8;
    memcpy(t->probed, t->blank, lc_unit_bytes(t->type->format) * LC_PANEL);
    t->type->pack_row(t->type, block, lc_unit_length(t->type->format), t->probed, lane);
    int at = 0;
    while (memcmp(t->probed + at, t->blank + at, LC_PANEL) == 0) at += LC_PANEL;
    while (t->probed[at] == t->blank[at]) at++;
    return 8 * at + __builtin_ctz(t->probed[at] ^ t->blank[at]);
}

static void find_moves(bit_map *t) {
    const uint8_t zeros[MAX_UNIT_BYTES] = {0};
    for (int lane = 0; lane < LC_PANEL; lane++)
        t->type->pack_row(t->type, zeros, lc_unit_length(t->type->format), t->blank, lane);
    move *last = NULL;
    for (int bit = 0; bit < 8 * lc_unit_bytes(t->type->format); bit++) {
        int to = find_packed_bit(t, bit, 0), shift = to % 8 - bit % 8;
        if (!last || last->byte != bit / 8 || last->offset != to / 8 || last->shift != shift)
            *(last = &t->moves[t->n_moves++]) =
                (move){bit / 8, 0, shift, to / 8, (find_packed_bit(t, bit, 1) - to) / 8};
        last->mask |= 1 << bit % 8;
    }
}

lc_status lc_restore_rows(const lc_type *type, const uint8_t *matrix, int64_t rows, int64_t cols,
                          uint8_t *out) {
    bit_map *t = lc_allocate(1, sizeof *t);
    if (!t) return lc_fail_memory();
    t->type = type;
    find_moves(t);
    size_t row_bytes = lc_row_bytes(type->format, cols), step = lc_unit_bytes(type->format);
    memset(out, 0, rows * row_bytes);
    for (int64_t row = 0; row < rows; row++) {
        int lane = row % LC_PANEL;
        const uint8_t *panel = matrix + (row - lane) * row_bytes;
        for (int i = 0; i < t->n_moves; i++) {
            move m = t->moves[i];
            const uint8_t *from = panel + m.offset + lane * m.stride, flipped = t->blank[m.offset];
            uint8_t *to = out + row * row_bytes + m.byte;
            for (size_t at = 0; at < row_bytes; at += step)
                to[at] |= (from[at * LC_PANEL] ^ flipped) << 8 >> (8 + m.shift) & m.mask;
        }
    }
    free(t);
    return LC_OK;
}
