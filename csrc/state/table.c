#include "state/table.h"

#include <stdlib.h>

#include "base/numbers.h"

static lc_sequence **bucket_of(const lc_table *table, int32_t id) {
    return &table->buckets[lc_mix64(id) & (table->n_buckets - 1)];
}

static void put_in_bucket(lc_table *table, lc_sequence *sequence) {
    lc_sequence **bucket = bucket_of(table, sequence->id);
    sequence->next_in_bucket = *bucket;
    *bucket = sequence;
}

lc_sequence *lc_table_find(const lc_table *table, int32_t id) {
    lc_sequence *sequence = table->count ? *bucket_of(table, id) : NULL;
    while (sequence && sequence->id != id) sequence = sequence->next_in_bucket;
    return sequence;
}

lc_status lc_table_reserve(lc_table *table, int64_t count) {
    if (table->count + count <= table->n_buckets) return LC_OK;
    int64_t n_buckets = 16;
    while (n_buckets < table->count + count) n_buckets *= 2;
    lc_sequence **buckets = lc_allocate(n_buckets, sizeof *buckets);
    if (!buckets) return lc_fail_memory();
    free(table->buckets);
    table->buckets = buckets;
    table->n_buckets = n_buckets;
    for (lc_sequence *each = table->first; each; each = each->next) put_in_bucket(table, each);
    return LC_OK;
}

void lc_table_add(lc_table *table, lc_sequence *sequence) {
    put_in_bucket(table, sequence);
    if ((sequence->next = table->first)) sequence->next->link = &sequence->next;
    *(sequence->link = &table->first) = sequence;
    table->count++;
}

void lc_table_remove(lc_table *table, lc_sequence *sequence) {
    lc_sequence **link = bucket_of(table, sequence->id);
    while (*link != sequence) link = &(*link)->next_in_bucket;
    *link = sequence->next_in_bucket;
    if ((*sequence->link = sequence->next)) sequence->next->link = sequence->link;
    table->count--;
}
