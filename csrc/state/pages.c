#include "state/pages.h"

#include <stdlib.h>
#include <string.h>

static void free_page(lc_page_pool *pool, lc_page *page) {
    if (page->memory.data) lc_slab_free(&pool->slab, page->memory);
    if (page->device_part)
        pool->device->api->free(pool->device, page->device_part,
                                lc_device_part_size(&pool->layout));
    free(page);
}

static lc_status allocate_page(lc_page_pool *pool, lc_page **result) {
    lc_page *page = lc_allocate(1, sizeof *page);
    if (!page) return lc_fail_memory();
    lc_status status = lc_slab_alloc(&pool->slab, &page->memory);
    if (status == LC_OK && pool->device)
        status = pool->device->api->allocate(pool->device, lc_device_part_size(&pool->layout),
                                             &page->device_part);
    if (status == LC_OK) *result = page;
    else free_page(pool, page);
    return status;
}

static lc_status take_page(lc_page_pool *pool, lc_page **page) {
    if (pool->spare) {
        *page = pool->spare;
        pool->spare = pool->spare->next_spare;
        pool->spare_size -= pool->slab.piece_size;
    } else {
        LC_TRY(allocate_page(pool, page));
    }
    (*page)->references = 1;
    (*page)->held = 0;
    (*page)->unwritten = false;
    pool->n_pages++;
    return LC_OK;
}

static void release_page(lc_page_pool *pool, lc_page *page) {
    if (!page || --page->references > 0) return;
    pool->n_pages--;
    if (pool->spare_size + pool->slab.piece_size > pool->spare_limit) {
        free_page(pool, page);
        return;
    }
    page->next_spare = pool->spare;
    pool->spare = page;
    pool->spare_size += pool->slab.piece_size;
}

void lc_pages_free_spare(lc_page_pool *pool, size_t size) {
    for (; pool->spare_size > size; pool->spare_size -= pool->slab.piece_size) {
        lc_page *page = pool->spare;
        pool->spare = page->next_spare;
        free_page(pool, page);
    }
}

void lc_page_replace(lc_page_pool *pool, lc_page **page, lc_page *other) {
    if (other) other->references++;
    release_page(pool, *page);
    *page = other;
}

lc_status lc_page_make_writable(lc_page_pool *pool, lc_page **page) {
    lc_page *shared = *page, *copy = NULL;
    if (!shared) return take_page(pool, page);
    if (shared->references == 1) return LC_OK;
    LC_TRY(take_page(pool, &copy));
    memcpy(copy->memory.data, shared->memory.data, lc_device_part_start(&pool->layout));
    copy->held = shared->held;
    lc_status status = LC_OK;
    if (pool->device)
        status =
            pool->device->api->transfer(pool->device, LC_COPY, copy->device_part,
                                        shared->device_part, lc_device_part_size(&pool->layout));
    if (status == LC_OK) lc_page_replace(pool, page, copy);
    release_page(pool, copy);
    return status;
}

lc_status lc_pages_extend(lc_page_table *table, int64_t n_tokens) {
    int64_t n_pages = lc_ceil_div(n_tokens, LC_PAGE);
    LC_TRY(lc_grow(&table->pages, &table->capacity, n_pages, sizeof(lc_page *)));
    while (table->n_pages < n_pages) table->pages[table->n_pages++] = NULL;
    return LC_OK;
}

void lc_pages_truncate(lc_page_pool *pool, lc_page_table *table, int64_t n_tokens) {
    while (table->n_pages > lc_ceil_div(n_tokens, LC_PAGE))
        release_page(pool, table->pages[--table->n_pages]);
}

lc_status lc_pages_download(const lc_page_pool *pool, const lc_page_table *table, lc_range tokens) {
    size_t start = lc_device_part_start(&pool->layout), size = lc_device_part_size(&pool->layout);
    for (int64_t n = tokens.first / LC_PAGE; pool->device && n * LC_PAGE < tokens.end; n++) {
        const lc_page *page = table->pages[n];
        if (page && page->held)
            LC_TRY(pool->device->api->transfer(pool->device, LC_READ, page->memory.data + start,
                                               page->device_part, size));
    }
    return LC_OK;
}

lc_status lc_pages_end_download(const lc_page_pool *pool, const lc_page_table *table,
                                lc_range tokens, bool changed) {
    size_t start = lc_device_part_start(&pool->layout), size = lc_device_part_size(&pool->layout);
    for (int64_t n = tokens.first / LC_PAGE; pool->device && n * LC_PAGE < tokens.end; n++) {
        const lc_page *page = table->pages[n];
        if (!page) continue;
        if (changed)
            LC_TRY(pool->device->api->transfer(pool->device, LC_WRITE, page->device_part,
                                               page->memory.data + start, size));
        lc_discard(page->memory.data + start, size);
    }
    return LC_OK;
}
