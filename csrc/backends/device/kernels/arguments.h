// The device kernels and their arguments, as C, CUDA and GLSL all read them.
//
// Every kernel runs in `n_groups` workgroups (CUDA's thread blocks) of LC_GROUP_SIZE threads.
// Addresses are the device's, and 0 stands for an absent operand. Vulkan promises 128 bytes of
// arguments and no more.
#ifndef LC_ARGUMENTS_H
#define LC_ARGUMENTS_H

#define LC_GROUP_SIZE 256u
#define LC_DEVICE_MAX_HEAD 256u

// X(name, its arguments). A kernel has variants by a TYPE, which is GGUF's number, and a SIZE.
#define LC_DEVICE_KERNELS(X)                                                                       \
    X(copy, copy)                                                                                  \
    X(map, map)                                                                                    \
    X(take_weights, map)                                                                           \
    X(norm, norm)                                                                                  \
    X(to_halves, norm)                                                                             \
    X(rope_table, rope)                                                                            \
    X(rope, rope)                                                                                  \
    X(few_product, product)                                                                        \
    X(tiled_product, product)                                                                      \
    X(route, experts)                                                                              \
    X(mix_experts, experts)                                                                        \
    X(store, attention) X(attend_rows, attention) X(attend_tiles, attention) X(merge, attention)

// copy moves `count` units of 16 bytes, one a thread. If `from` is 0, it writes zeros.
struct lc_copy_arguments {
    uint32_t n_groups, count;
    uint64_t result, from;
};

// What is done with a second operand.
#define LC_WITH_NOTHING 0u
#define LC_WITH_ADDEND 1u
#define LC_WITH_FACTOR 2u
#define LC_WITH_REPLACEMENT 3u // it replaces the rows whose index is not 0

// map computes activation(x * factor), combined with `other`. Without a replacement, indices pick
// rows of x; one that is not below `n_table_rows` sets the word at `fault`.
struct lc_map_arguments {
    uint32_t n_groups, cols;
    uint64_t result, x, other, indices, fault;
    uint32_t x_stride, other_stride, n_table_rows, activation, combination;
    float factor;
};

// norm and to_halves have a workgroup for each `cols` values. to_halves pads its rows to whole
// steps, scales them into float16's range, and writes to `factors` what their products must be
// multiplied by.
struct lc_norm_arguments {
    uint32_t n_groups, cols;
    uint64_t result, x, weight, bias, factors;
    uint32_t centered;
    float epsilon;
};

// For rope_table, x is the positions and `table` the frequencies.
struct lc_rope_arguments {
    uint32_t n_groups, cols;
    uint64_t result, x, table, divisors;
    uint32_t head_size, table_cols, interleaved;
    float magnitude;
};

// A product's mode is an activation, plus these.
#define LC_MODE_COMBINATION 4u // the bit at which an LC_WITH_ value starts
#define LC_MODE_GATED 64u
#define LC_MODE_WIDE 128u // a workgroup of few_product takes 32 rows of weights, not 16
// The bit at which a count of choices starts. If that is not 0, a weight is a stack of experts,
// `other` holds an expert for each result row, and that many result rows share a row of x.
#define LC_MODE_CHOICES 16u

#define LC_FEW_TOKENS 4u
#define LC_TILE_TOKENS 128u
#define LC_TILE_ROWS 64u
#define LC_TILE_STEP 64u

// For tiled_product, x and `norm` are the result and the factors of to_halves.
struct lc_product_arguments {
    uint32_t n_groups, mode;
    uint64_t x, norm, other, weights[3], biases[3], results[3];
    uint32_t rows[3], depth, n_tokens;
    float epsilon;
};

// `experts` and `shares` are [token][n_used].
struct lc_experts_arguments {
    uint32_t n_groups, cols;
    uint64_t result, x, experts, shares;
    uint32_t n_used, normalize;
};

#define LC_QUERY_ROWS 4u
#define LC_QUERY_TILE 128u
#define LC_KEY_CHUNK 128u

// `token_table` starts with four words for each token: the offset from `token_table` of its
// sequence's page addresses, its own index, and the first and end index of the keys that it sees. A
// sequence's positions, if there is a bias, run backwards from its page addresses.
//
// Each token has a query row for each of the `gqa_ratio` heads that share a KV head. A tile is two
// words: the first of some rows of one sequence, and their number.
//
// With several KV splits, as in flash decoding, each takes every n_kv_splits-th chunk of keys. It
// writes to `partials`, which is [token][head][KV split][head_size + 2]: the weighted values, the
// largest score and the sum of exponentials.
struct lc_attention_arguments {
    uint32_t n_groups, n_tokens;
    uint64_t result, q, k, v, table, bias, token_table, tiles, partials;
    uint32_t slot_offset, head_bytes, head_size, n_heads, gqa_ratio;
    uint32_t table_cols, interleaved, max_distance, n_tiles, n_kv_splits;
    float scale, cap;
};

#endif
