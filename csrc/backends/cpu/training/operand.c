#include "backends/cpu/training/operand.h"

// A share of the next tile is prefetched before each PACED_ROWS rows.
enum { PACED_ROWS = 48, CACHE_LINE = 64 };

void lc_read_region(const lc_kernels *kernels, lc_view v, lc_region r, lc_rows_view out) {
    float *data = v.data;
    if (v.transposed) {
        kernels->transpose(out, (lc_rows_view){data + r.col * v.stride + r.row, v.stride}, r.n_cols,
                           r.n_rows);
        return;
    }
    lc_rows_view from = {data + r.row * v.stride + r.col, v.stride};
    kernels->map((lc_mapping){LC_IDENTITY, LC_UNARY}, out, from, from, r.n_rows, r.n_cols);
}

void lc_lay_out_rows(const lc_kernels *kernels, lc_view a, int64_t row, int n_rows, int64_t first,
                     float *laid_out) {
    lc_read_region(
        kernels, a, (lc_region){row, first, n_rows, lc_min(LC_FLOAT_DEPTH, a.cols - first)},
        (lc_rows_view){laid_out + first * a.rows + row * LC_FLOAT_DEPTH, LC_FLOAT_DEPTH});
}

// Returns the address of the unit that holds this column, in the panel that starts at stored row
// `row`.
static const uint8_t *unit_at(lc_view v, int64_t row, int64_t column) {
    return (const uint8_t *)v.data + row * lc_row_bytes(v.type->format, v.stride) +
           lc_row_bytes(v.type->format, column) * LC_PANEL;
}

// Dequantises the columns from `first` of the panel at stored row `row`, to out[count][LC_PANEL].
static void read_panel(const lc_kernels *kernels, lc_view v, int64_t row, int64_t first, int count,
                       float *out) {
    lc_format format = v.type->format;
    if (format.scaling != LC_OPAQUE) {
        kernels->dequantize(v.type->id, unit_at(v, row, 0), first, count, out);
        return;
    }
    _Alignas(LC_ALIGNMENT) uint32_t wide[LC_MAX_UNIT / LC_BLOCK * LC_WIDE_WORDS * LC_PANEL];
    int64_t within = first % lc_unit_length(format);
    kernels->widen(v.type, unit_at(v, row, first), within + count, (uint8_t *)wide);
    kernels->dequantize(LC_TYPE_WIDE, (const uint8_t *)wide, within, count, out);
}

// Copies a region of b to tile[r.n_rows][LC_PANEL], dequantising and transposing as needed.
static void read_tile(const lc_kernels *kernels, lc_view b, lc_region r, float *tile) {
    if (r.n_cols < LC_PANEL) memset(tile, 0, r.n_rows * LC_PANEL * sizeof(float));
    if (!b.type) {
        lc_read_region(kernels, b, r, (lc_rows_view){tile, LC_PANEL});
    } else if (b.transposed) {
        read_panel(kernels, b, r.col, r.row, r.n_rows, tile);
    } else {
        for (int done = 0; done < r.n_rows; done += LC_PANEL) {
            _Alignas(LC_ALIGNMENT) float square[LC_PANEL * LC_PANEL];
            read_panel(kernels, b, r.row + done, r.col, r.n_cols, square);
            kernels->transpose((lc_rows_view){tile + done * LC_PANEL, LC_PANEL},
                               (lc_rows_view){square, LC_PANEL}, r.n_cols, LC_PANEL);
        }
    }
}

// The memory of a tile, to prefetch: equal spans of bytes, `distance` apart.
typedef struct {
    const uint8_t *start;
    int64_t n_spans, span_bytes, distance, done; // `done` counts the bytes prefetched
} footprint;

static footprint footprint_of(lc_view b, lc_region r) {
    if (b.transposed) r = (lc_region){r.col, r.row, r.n_cols, r.n_rows};
    if (!b.type)
        return (footprint){(const uint8_t *)((float *)b.data + r.row * b.stride + r.col), r.n_rows,
                           r.n_cols * sizeof(float), b.stride * sizeof(float), 0};
    const uint8_t *start = unit_at(b, r.row, r.col);
    int64_t end = lc_round_up(r.col + r.n_cols, lc_unit_length(b.type->format));
    return (footprint){start, lc_ceil_div(r.n_rows, LC_PANEL), unit_at(b, r.row, end) - start,
                       lc_row_bytes(b.type->format, b.stride) * LC_PANEL, 0};
}

static void prefetch_until(footprint *f, int64_t end) {
    for (; f->done < end && f->n_spans;
         f->n_spans--, f->start += f->distance, f->done += f->span_bytes)
        for (int64_t at = 0; at < f->span_bytes; at += CACHE_LINE)
            __builtin_prefetch(f->start + at, 0, 2);
}

static lc_region tile_at(lc_view b, lc_region region, int64_t index) {
    int64_t n_panels = lc_ceil_div(region.n_cols, LC_PANEL);
    int64_t k = index / n_panels * LC_FLOAT_DEPTH, column = index % n_panels * LC_PANEL;
    return (lc_region){k, region.col + column, lc_min(LC_FLOAT_DEPTH, b.rows - k),
                       lc_min(LC_PANEL, region.n_cols - column)};
}

static lc_rows_view from(lc_rows_view v, int64_t row, int64_t column) {
    return (lc_rows_view){v.data ? v.data + row * v.stride + column : NULL, v.stride};
}

void lc_multiply_region(const lc_kernels *kernels, const float *a, int64_t a_rows, lc_view b,
                        lc_region region, lc_sums sums) {
    _Alignas(LC_ALIGNMENT) float tile[LC_FLOAT_DEPTH * LC_PANEL];
    // With no depth, one empty chunk still takes the sums from their start to their end.
    int64_t n_tiles =
        lc_max(1, lc_ceil_div(b.rows, LC_FLOAT_DEPTH)) * lc_ceil_div(region.n_cols, LC_PANEL);
    for (int64_t index = 0; index < n_tiles; index++) {
        lc_region own = tile_at(b, region, index);
        read_tile(kernels, b, own, tile);
        footprint next =
            index + 1 < n_tiles ? footprint_of(b, tile_at(b, region, index + 1)) : (footprint){0};
        int64_t next_bytes = next.n_spans * next.span_bytes;
        for (int64_t row = 0; row < region.n_rows; row += PACED_ROWS) {
            prefetch_until(&next, next_bytes * (row + PACED_ROWS) / region.n_rows);
            kernels->multiply_floats(&(lc_float_product){
                .type = LC_F32,
                .panel = tile,
                .depth = own.n_rows,
                .x = a + own.row * a_rows + (region.row + row) * LC_FLOAT_DEPTH,
                .n_rows = lc_min(PACED_ROWS, region.n_rows - row),
                .addend = from(own.row == 0 ? sums.start : sums.between, row, own.col - region.col),
                .sums = from(own.row + own.n_rows == b.rows ? sums.end : sums.between, row,
                             own.col - region.col),
            });
        }
    }
}
