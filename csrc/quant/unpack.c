// Reading single rows back out of the packed layout.
#include "base/numbers.h"
#include "quant/pack.h"

static void unpack_codes(int bits, const uint32_t *planes, uint8_t *codes) {
    for (int q = 0; q < LC_QUADS; q++) {
        int extra = bits - 4;
        uint32_t quad =
            bits == 8 ? planes[q * LC_PANEL] : lc_byte_bits(planes[q % 4 * LC_PANEL], q / 4 * 4, 4);
        if (bits > 4 && bits < 8)
            quad |= lc_byte_bits(planes[(4 + q * extra / 8) * LC_PANEL], q * extra % 8, extra) << 4;
        memcpy(codes + 4 * q, &quad, 4);
    }
}

// The first four values have six bits of `own` each. The last four have a nibble of `shared`, and
// above it the two bits that the first four leave over.
static int six_bit_value(uint32_t own, uint32_t shared, int index) {
    uint32_t four = index < 4 ? lc_byte_bits(own, 0, 6)
                              : lc_byte_bits(shared, 0, 4) | lc_byte_bits(own, 6, 2) << 4;
    return four >> index % 4 * 8 & 0xff;
}

void lc_unpack_unit(lc_format format, const uint8_t *unit, int lane, lc_unit *unpacked) {
    const uint16_t *halves = (const uint16_t *)unit + lane;
    const uint32_t *words = (const uint32_t *)(unit + 2 * lc_unit_halves(format) * LC_PANEL) + lane;
    const uint32_t *planes = words + lc_unit_words(format) * LC_PANEL;
    for (int b = 0; b < lc_unit_length(format) / LC_BLOCK; b++)
        unpack_codes(format.bits, planes + b * format.bits * LC_PANEL,
                     unpacked->codes + b * LC_BLOCK);

    float factor = lc_from_f16(halves[0]);
    if (format.scaling == LC_BLOCK_SCALES) {
        unpacked->scales[0] = factor;
    } else if (format.scaling == LC_HALF_SCALES) {
        for (int g = 0; g < 16; g++)
            unpacked->scales[g] = factor * (int8_t)(words[g / 4 * LC_PANEL] >> g % 4 * 8);
    } else {
        float min_factor = lc_from_f16(halves[LC_PANEL]);
        uint32_t shared = words[2 * LC_PANEL];
        for (int b = 0; b < 8; b++) {
            unpacked->scales[b] = factor * six_bit_value(words[0], shared, b);
            unpacked->mins[b] = min_factor * six_bit_value(words[LC_PANEL], shared >> 4, b);
        }
    }
}

void lc_unpack_row(const lc_type *type, const uint8_t *matrix, int64_t row, int64_t cols,
                   float *values) {
    lc_format format = type->format;
    int lane = row % LC_PANEL;
    const uint8_t *panel = matrix + (row - lane) * lc_row_bytes(format, cols);
    if (format.scaling == LC_FLOATS) {
        for (int64_t i = 0; i < cols; i++)
            values[i] = lc_float_at(type->id, panel, i * LC_PANEL + lane);
        return;
    }
    int length = lc_unit_length(format), group = LC_BLOCK / lc_block_groups(format);
    for (int64_t first = 0; first < cols; first += length) {
        lc_unit unit;
        lc_unpack_unit(format, panel + lc_row_bytes(format, first) * LC_PANEL, lane, &unit);
        for (int g = 0; g < length / group; g++)
            for (int i = g * group; i < (g + 1) * group; i++)
                values[first + i] =
                    format.scaling == LC_SCALES_AND_MINS
                        ? unit.scales[g] * unit.codes[i] - unit.mins[g]
                        : unit.scales[g] * (unit.codes[i] - (1 << (format.bits - 1)));
    }
}
