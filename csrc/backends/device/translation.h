// Turning a graph's nodes into launches.
//
// A translation goes ahead whether or not the scratch and staging buffers are large enough, and
// notes what it needed. If they were not, they grow and it is made again.
#pragma once

#include "backends/device/device.h"

// The tables of lc_attention_arguments, which the nodes that see the same keys share.
typedef struct {
    const lc_attention_op *op;
    uint64_t token_table, tiles;
    int64_t n_tiles, longest; // `longest` is the most keys that a token sees
    bool tiled;
} lc_attention_tables;

typedef struct {
    const lc_run *run;
    const lc_node *node;
    lc_stream *stream;
    uint64_t scratch;
    // The first `scratch_kept` bytes outlast their node, as they hold attention's tables.
    size_t scratch_kept, scratch_used, scratch_needed, staging_needed;
    lc_attention_tables tables[4];
    int n_tables;
} lc_translation;

typedef lc_status lc_translator(lc_translation *t);

lc_translator lc_translate_unary, lc_translate_binary, lc_translate_scale, lc_translate_take_rows;
lc_translator lc_translate_replace_rows, lc_translate_split, lc_translate_norm;
lc_translator lc_translate_rope_table, lc_translate_rope;
lc_translator lc_translate_matmul, lc_translate_route, lc_translate_expert_ffn;
lc_translator lc_translate_attention;

// Launches a fused norm, unless `weight` is absent: normalises x into scratch, and points x there.
lc_status lc_launch_rms_norm(lc_translation *t, lc_matrix *x, int weight, float epsilon);
// Adds a fused residual to the node's result, unless it is absent.
lc_status lc_launch_residual(lc_translation *t, int residual);

#define LC_LAUNCH(t, kernel, type, size, n_groups, arguments)                                      \
    lc_stream_add((t)->stream, LC_KERNEL_##kernel, type, size, n_groups, &(arguments),             \
                  sizeof(arguments))

// Returns an operand, given a member of the node's signature such as t->node->matmul.x.
static inline lc_matrix lc_device_operand(const lc_translation *t, int value) {
    return lc_value_matrix(t->run, value);
}

static inline lc_matrix lc_device_result(const lc_translation *t, int index) {
    return lc_value_matrix(t->run, t->node->results[index]);
}

static inline uint64_t lc_address(lc_matrix matrix) { return (uint64_t)matrix.data; }

// Counts the workgroups for a kernel that has whole workgroups for each row and a thread for each
// column.
static inline int64_t lc_row_groups(int64_t rows, int64_t cols) {
    return rows * lc_ceil_div(cols, LC_GROUP_SIZE);
}

// Allocates scratch memory on the device, which lasts to the end of the node.
static inline uint64_t lc_take_scratch(lc_translation *t, size_t size) {
    uint64_t start = t->scratch + t->scratch_used;
    t->scratch_used += lc_round_up(size, LC_ALIGNMENT);
    t->scratch_needed = lc_max(t->scratch_needed, t->scratch_used);
    return start;
}

// Appends an upload of `size` bytes to `to`. The caller writes them to *staged, which is NULL if
// the staging buffer is too small.
lc_status lc_upload(lc_translation *t, uint64_t to, size_t size, void **staged);

// Returns the address of the word that a kernel sets when it meets an index outside its table.
static inline uint64_t lc_fault_address(const lc_translation *t) {
    return t->stream->staging.address;
}
