// One token's place within a page.
#include <string.h>

#include "memory/cache.h"

LC_INLINE void exchange(bool writing, char *cached, char *plain, size_t size) {
    memcpy(writing ? cached : plain, writing ? plain : cached, size);
}

LC_INLINE void transfer(bool writing, size_t element, const lc_cache_layout *layout, char *head,
                        int slot, char *key, char *value) {
    int size = layout->head_size;
    char *values = head + lc_keys_size(layout);
    for (int d = 0; d < size; d++)
        exchange(writing, head + (d * LC_PAGE + slot) * element, key + d * element, element);
    for (int d = 0; d < size; d += LC_PANEL)
        exchange(writing, values + (d * LC_PAGE + slot * LC_PANEL) * element, value + d * element,
                 lc_min(LC_PANEL, size - d) * element);
}

LC_INLINE void transfer_slot(bool writing, const lc_cache_layout *layout,
                             const lc_sequence *sequence, size_t offset, int64_t index, void *key,
                             void *value) {
    char *head = sequence->pages[index / LC_PAGE]->data + offset;
    if (lc_element_size(layout) == 2)
        transfer(writing, 2, layout, head, index % LC_PAGE, key, value);
    else transfer(writing, 4, layout, head, index % LC_PAGE, key, value);
}

void lc_slot_write(const lc_cache_layout *layout, const lc_sequence *sequence, size_t offset,
                   int64_t index, const void *key, const void *value) {
    transfer_slot(true, layout, sequence, offset, index, (void *)key, (void *)value);
}

void lc_slot_read(const lc_cache_layout *layout, const lc_sequence *sequence, size_t offset,
                  int64_t index, void *key, void *value) {
    transfer_slot(false, layout, sequence, offset, index, key, value);
}
