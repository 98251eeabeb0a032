// Reading single rows back out of the packed layout.
#include "base/numbers.h"
#include "quant/pack.h"

#define LANES 1
#include "quant/opaque_types.h"

static void unpack_codes(lc_format format, const uint32_t *planes, uint8_t *codes) {
    int bits = format.bits, low = lc_low_bits(bits), extra = bits - low;
    for (int q = 0; q < LC_QUADS; q++) {
        uint32_t quad = bits == 8 ? planes[q * LC_PANEL]
                                  : lc_byte_bits(planes[q % low * LC_PANEL], q / low * low, low);
        if (extra && bits < 8)
            quad |= lc_byte_bits(planes[(low + q * extra / 8) * LC_PANEL], q * extra % 8, extra)
                    << low;
        memcpy(codes + 4 * q, &quad, 4);
    }
    for (int i = 0; format.nonlinear && i < LC_BLOCK; i++) codes[i] = lc_levels(format)[codes[i]];
}

// Extracts one of the eight scales or mins of Q4_K and Q5_K. The first four have six bits of `own`
// each. The last four have a nibble of `shared`, and above it the two bits that the first four
// leave over.
static int six_bit_value(uint32_t own, uint32_t shared, int index) {
    uint32_t four = index < 4 ? lc_byte_bits(own, 0, 6)
                              : lc_byte_bits(shared, 0, 4) | lc_byte_bits(own, 6, 2) << 4;
    return four >> index % 4 * 8 & 0xff;
}

static int header_byte(const uint32_t *words, int index) {
    return words[index / 4 * LC_PANEL] >> index % 4 * 8 & 0xff;
}

static void unpack_scales(lc_format format, const uint16_t *halves, const uint32_t *words,
                          lc_unit *unit) {
    float factor = lc_unit_halves(format) ? lc_from_f16(halves[0]) : 0;
    float second = lc_has_mins(format) ? lc_from_f16(halves[LC_PANEL]) : 0;
    for (int g = 0; g < lc_unit_length(format) / LC_BLOCK * lc_block_groups(format); g++) {
        float *scale = &unit->scales[g], *min = &unit->mins[g];
        int low, high;
        switch (format.scaling) {
        case LC_SHORT_SCALES:
            low = words[0] >> 4 * g & 15, high = halves[LC_PANEL] >> 2 * g & 3;
            *scale = factor * ((low | high << 4) - 32);
            break;
        case LC_SCALES_AND_MINS:
            *scale = factor * six_bit_value(words[0], words[2 * LC_PANEL], g);
            *min = second * six_bit_value(words[LC_PANEL], words[2 * LC_PANEL] >> 4, g);
            break;
        case LC_HALF_SCALES: *scale = factor * (int8_t)header_byte(words, g); break;
        case LC_SHORT_HALF_SCALES:
            low = header_byte(words, g % 8) >> g / 8 * 4 & 15;
            high = header_byte(words, 8 + g % 4) >> g / 4 * 2 & 3;
            *scale = factor * ((low | high << 4) - 32);
            break;
        case LC_HALF_SCALES_AND_MINS:
            *scale = factor * (header_byte(words, g) & 15);
            *min = second * (header_byte(words, g) >> 4);
            break;
        case LC_FLOAT_HALF_SCALES: *scale = lc_from_bits(words[g * LC_PANEL]); break;
        default: *scale = factor, *min = -second;
        }
    }
}

// MXFP4's scale is 2^(exponent - 127). It is halved here, as the codes are doubled.
static float half_power(uint32_t exponent) {
    return lc_from_bits(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
}

void lc_unpack_unit(lc_format format, const uint8_t *unit, int lane, lc_unit *unpacked) {
    const uint32_t *words =
        (const uint32_t *)(unit + lc_bytes_before_words(format) * LC_PANEL) + lane;
    const uint32_t *planes = words + lc_unit_words(format) * LC_PANEL;
    for (int b = 0; b < lc_unit_length(format) / LC_BLOCK; b++)
        unpack_codes(format, planes + b * format.bits * LC_PANEL, unpacked->codes + b * LC_BLOCK);
    if (lc_has_exponents(format)) unpacked->scales[0] = half_power(unit[lane]);
    else unpack_scales(format, (const uint16_t *)unit + lane, words, unpacked);
}

void lc_dequantize_lane(lc_format format, const uint8_t *panel, int lane, int64_t cols,
                        float *values) {
    int length = lc_unit_length(format), group = LC_BLOCK / lc_block_groups(format);
    int zero = 1 << (lc_code_bits(format) - 1);
    for (int64_t first = 0; first < cols; first += length) {
        lc_unit unit;
        lc_unpack_unit(format, panel + lc_row_bytes(format, first) * LC_PANEL, lane, &unit);
        for (int g = 0; g < length / group; g++)
            for (int i = g * group; i < (g + 1) * group; i++)
                values[first + i] = lc_has_mins(format)
                                        ? unit.scales[g] * unit.codes[i] - unit.mins[g]
                                        : unit.scales[g] * (unit.codes[i] - zero);
    }
}

void lc_widen_panel(const lc_type *type, const uint8_t *panel, int64_t cols, uint8_t *wide) {
    widen_rows(type, panel, 0, LC_PANEL, cols, wide);
}

void lc_unpack_row(const lc_type *type, const uint8_t *matrix, int64_t row, int64_t cols,
                   float *values) {
    lc_format format = type->format;
    int lane = row % LC_PANEL;
    const uint8_t *panel = matrix + (row - lane) * lc_row_bytes(format, cols);
    if (format.scaling == LC_FLOATS) {
        for (int64_t i = 0; i < cols; i++)
            values[i] = lc_float_at(type->id, panel, i * LC_PANEL + lane);
    } else if (format.scaling == LC_OPAQUE) {
        uint32_t wide[LC_MAX_UNIT / LC_BLOCK * LC_WIDE_WORDS * LC_PANEL];
        for (int64_t unit = 0, length = lc_unit_length(format); unit < cols / length; unit++) {
            widen_rows(type, panel + unit * LC_PANEL * lc_unit_bytes(format), lane, lane + 1,
                       length, (uint8_t *)wide);
            lc_dequantize_lane(LC_WIDE, (const uint8_t *)wide, lane, length,
                               values + unit * length);
        }
    } else {
        lc_dequantize_lane(format, panel, lane, cols, values);
    }
}
