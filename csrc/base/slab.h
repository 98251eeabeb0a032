// Pieces of one size, cut from a few large mappings. A mapping for each piece would cost a system
// call each, and would keep small pieces off huge pages.
#pragma once

#include "base/base.h"

typedef struct {
    size_t piece_size;
    int64_t n_taken;
    struct lc_slab_block *with_room; // a list of the blocks that have a free piece
} lc_slab;

typedef struct {
    char *data;
    struct lc_slab_block *block;
} lc_piece;

// The piece is aligned to LC_ALIGNMENT, and its contents are unspecified.
lc_status lc_slab_take(lc_slab *slab, lc_piece *piece);
// The memory goes back to the system at once, so a slab with no pieces taken holds nothing.
void lc_slab_give(lc_slab *slab, lc_piece piece);
