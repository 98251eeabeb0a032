// A slab allocator: pieces of one size, cut from a few large mappings. A mapping for each piece
// would cost a system call each, and would keep small pieces off huge pages.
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

// Allocates a piece that is aligned to LC_ALIGNMENT. Its contents are unspecified.
lc_status lc_slab_alloc(lc_slab *slab, lc_piece *piece);
// Frees a piece. Its memory goes back to the system at once, so an empty slab holds nothing.
void lc_slab_free(lc_slab *slab, lc_piece piece);
