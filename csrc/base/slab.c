#include "base/slab.h"

#include <stdlib.h>

// AddressSanitizer sees an overrun only at the end of a mapping.
#ifdef __SANITIZE_ADDRESS__
enum { MAX_PIECES = 1 };
#else
enum { MAX_PIECES = 64 };
#endif
enum { MAX_BLOCK_BYTES = 32 << 20 };

typedef struct lc_slab_block {
    char *data;
    int n_pieces;
    uint64_t free; // a bit for each piece that is free
    struct lc_slab_block *next, **link;
} block;

static size_t stride(const lc_slab *slab) { return lc_round_up(slab->piece_size, LC_ALIGNMENT); }

static uint64_t all_pieces(const block *b) { return UINT64_MAX >> (64 - b->n_pieces); }

static void link_block(lc_slab *slab, block *b) {
    if ((b->next = slab->with_room)) b->next->link = &b->next;
    *(b->link = &slab->with_room) = b;
}

static void unlink_block(block *b) {
    if ((*b->link = b->next)) b->next->link = b->link;
}

// Maps another block. Blocks double, so that no more is mapped in advance than is already in use.
static lc_status add_block(lc_slab *slab) {
    block *b = lc_allocate(1, sizeof *b);
    if (!b) return lc_fail_memory();
    int64_t most = lc_min(MAX_PIECES, MAX_BLOCK_BYTES / stride(slab));
    b->n_pieces = lc_max(1, lc_min(slab->n_taken, most));
    b->free = all_pieces(b);
    if (!(b->data = lc_map(b->n_pieces * stride(slab)))) {
        free(b);
        return lc_fail_memory();
    }
    link_block(slab, b);
    return LC_OK;
}

lc_status lc_slab_alloc(lc_slab *slab, lc_piece *piece) {
    if (!slab->with_room) LC_TRY(add_block(slab));
    block *b = slab->with_room;
    *piece = (lc_piece){b->data + __builtin_ctzll(b->free) * stride(slab), b};
    b->free &= b->free - 1;
    if (!b->free) unlink_block(b);
    slab->n_taken++;
    return LC_OK;
}

void lc_slab_free(lc_slab *slab, lc_piece piece) {
    block *b = piece.block;
    if (!b->free) link_block(slab, b);
    b->free |= UINT64_C(1) << (piece.data - b->data) / stride(slab);
    slab->n_taken--;
    if (b->free != all_pieces(b)) {
        lc_discard(piece.data, stride(slab));
        return;
    }
    unlink_block(b);
    lc_unmap(b->data, b->n_pieces * stride(slab));
    free(b);
}
