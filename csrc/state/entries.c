// One token's key and value: their encoding, and their place within a page.
#include "base/numbers.h"
#include "state/pages.h"

void lc_vector_encode(const lc_page_layout *layout, const float *x, char *encoded) {
    int size = layout->head_size;
    if (layout->type == LC_F32) memcpy(encoded, x, size * sizeof(float));
    for (int d = 0; layout->type == LC_F16 && d < size; d++)
        memcpy(encoded + 2 * d, &(uint16_t){lc_to_f16(x[d])}, 2);
    for (int d = 0; layout->type == LC_Q8_0 && d < size; d += LC_BLOCK) {
        float scale = lc_quantize_int8(x + d, lc_min(LC_BLOCK, size - d), (int8_t *)encoded + d);
        memcpy(encoded + size + d / LC_BLOCK * sizeof scale, &scale, sizeof scale);
    }
}

void lc_vector_decode(const lc_page_layout *layout, const char *encoded, float *x) {
    int size = layout->head_size;
    if (layout->type == LC_F32) memcpy(x, encoded, size * sizeof(float));
    for (int d = 0; layout->type == LC_F16 && d < size; d++) {
        uint16_t half;
        memcpy(&half, encoded + 2 * d, 2);
        x[d] = lc_from_f16(half);
    }
    for (int d = 0; layout->type == LC_Q8_0 && d < size; d++) {
        float scale;
        memcpy(&scale, encoded + size + d / LC_BLOCK * sizeof scale, sizeof scale);
        x[d] = (int8_t)encoded[d] * scale;
    }
}

// Copies into the page if `writing`, and otherwise out of it.
LC_INLINE void copy_bytes(bool writing, char *cached, char *plain, size_t size) {
    memcpy(writing ? cached : plain, writing ? plain : cached, size);
}

// Copies between `count` contiguous elements and one token's column of a panel.
LC_INLINE void copy_column(bool writing, char *panel, int token, char *plain, int count,
                           size_t size) {
    for (int i = 0; i < count; i++)
        copy_bytes(writing, panel + (i * LC_PAGE + token) * size, plain + i * size, size);
}

LC_INLINE void transfer(bool writing, size_t element, const lc_page_layout *layout, char *head,
                        int token, char *entry) {
    int size = layout->head_size, n_scales = lc_scale_count(layout);
    char *value = entry + lc_entry_size(layout) / 2, *values = head + lc_values_start(layout);
    char *key_scales = head + lc_key_scales_start(layout);
    char *value_scales = head + lc_value_scales_start(layout);
    copy_column(writing, head, token, entry, size, element);
    for (int d = 0; d < size; d += LC_PANEL)
        copy_bytes(writing, values + (d * LC_PAGE + token * LC_PANEL) * element,
                   value + d * element, lc_min(LC_PANEL, size - d) * element);
    copy_column(writing, key_scales, token, entry + size * element, n_scales, sizeof(float));
    copy_column(writing, value_scales, token, value + size * element, n_scales, sizeof(float));
}

LC_INLINE void transfer_entry(bool writing, const lc_page_layout *layout,
                              const lc_page_table *table, size_t offset, int64_t index,
                              char *entry) {
    char *head = table->pages[index / LC_PAGE]->memory.data + offset;
    switch (lc_element_size(layout)) {
    case 1: transfer(writing, 1, layout, head, index % LC_PAGE, entry); break;
    case 2: transfer(writing, 2, layout, head, index % LC_PAGE, entry); break;
    default: transfer(writing, 4, layout, head, index % LC_PAGE, entry);
    }
}

void lc_entry_write(const lc_page_layout *layout, const lc_page_table *table, size_t offset,
                    int64_t index, const char *entry) {
    transfer_entry(true, layout, table, offset, index, (char *)entry);
}

void lc_entry_read(const lc_page_layout *layout, const lc_page_table *table, size_t offset,
                   int64_t index, char *entry) {
    transfer_entry(false, layout, table, offset, index, entry);
}
