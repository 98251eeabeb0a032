// A recurrent group's section of saved state. It has each sequence's present state, and none of its
// checkpoints.
//
//   group_header
//   for each sequence, unless an earlier one ends with the same token: float32 [n_slots][slot_size]
#include <stdlib.h>

#include "state/recurrent_group.h"

typedef struct {
    int32_t kind, n_slots, slot_size;
} group_header;

static group_header header_of(const lc_group *group) {
    return (group_header){group->kind, group->pool.layout.n_slots, group->slot_size};
}

static uint32_t last_token_number(const lc_listing *listing, const lc_sequence *sequence) {
    const lc_tokens *tokens = &sequence->tokens[LC_DECODER];
    return listing->numbers[tokens->cells[tokens->length - 1]];
}

lc_status lc_recurrent_save(const lc_group *group, const lc_listing *listing, lc_writer *writer) {
    bool *written = lc_allocate(listing->n_tokens, sizeof(bool));
    if (!written) return lc_fail_memory();
    group_header header = header_of(group);
    lc_write(writer, &header, sizeof header);
    for (int64_t k = 0; k < listing->n_sequences; k++) {
        const lc_page_table *table = &listing->sequences[k]->parts[group->index];
        bool *is_written = &written[last_token_number(listing, listing->sequences[k])];
        for (int slot = 0; !*is_written && slot < header.n_slots; slot++)
            lc_write(writer, lc_snapshot_slot(group, table->pages[table->n_pages - 1], slot),
                     group->slot_size * sizeof(float));
        *is_written = true;
    }
    free(written);
    return LC_OK;
}

// `loaded` has the snapshot, if there is one yet, that ends with each distinct token.
static lc_status load_sequence(lc_group *group, const lc_listing *listing, lc_sequence *sequence,
                               lc_page **loaded, lc_reader *reader) {
    lc_page_table *table = &sequence->parts[group->index];
    lc_page **snapshot = &loaded[last_token_number(listing, sequence)];
    int64_t length = sequence->tokens[LC_DECODER].length;
    if (*snapshot && (*snapshot)->length != length) return lc_fail_damaged();
    LC_TRY(lc_snapshots_append(group, table, *snapshot));
    if (*snapshot) return LC_OK;
    *snapshot = table->pages[0];
    (*snapshot)->length = length;
    for (int slot = 0; slot < group->pool.layout.n_slots; slot++)
        LC_TRY(lc_read(reader, lc_snapshot_slot(group, *snapshot, slot),
                       group->slot_size * sizeof(float)));
    return LC_OK;
}

lc_status lc_recurrent_load(lc_group *group, const lc_listing *listing, lc_reader *reader) {
    group_header stored, ours = header_of(group);
    LC_TRY(lc_read(reader, &stored, sizeof stored));
    if (memcmp(&stored, &ours, sizeof ours) != 0)
        return lc_fail(LC_BAD_STATE, "the state is of a model with other sizes");
    lc_page **loaded = lc_allocate(listing->n_tokens, sizeof *loaded);
    lc_status status = loaded ? LC_OK : lc_fail_memory();
    for (int64_t k = 0; status == LC_OK && k < listing->n_sequences; k++)
        status = load_sequence(group, listing, listing->sequences[k], loaded, reader);
    free(loaded);
    return status;
}
