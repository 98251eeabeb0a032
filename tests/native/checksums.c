// Prints checksums of a small model's results, and of the decoders', without Python. Every
// processor and kernel set must print the same, so this tests those that have no Python to hand.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "backends/cpu/kernels/kernels.h"
#include "graph/ops.h"

enum { WIDTH = 256, HEAD = 42, HEADS = 6, KV_HEADS = 2, VOCABULARY = 77, MAX_TOKENS = 150 };

// The recurrent layers. A head's 40 values are a whole panel and a part of one.
enum { TAPS = 4, KEY = 20, VALUE = 40, MIXED = 2 * KEY + 2 * VALUE, STATE = 2 * KEY * VALUE };

static lc_backend *backend;
static lc_pool *pool;
static lc_graph *graph;

static void must(lc_status status) {
    if (status == LC_OK) return;
    fprintf(stderr, "%s\n", lc_last_error()->message);
    exit(1);
}

static uint64_t noise(void) {
    static uint64_t counter;
    return lc_mix64(++counter);
}

static float small_float(void) { return (int16_t)noise() * 0x1p-18f; }

static int constant(lc_shape shape, const void *data, size_t size) {
    size_t needed;
    lc_buffer *buffer;
    lc_tensor *tensor;
    int value;
    must(lc_tensor_size(shape, &needed));
    must(lc_buffer_new(backend, needed, &buffer));
    must(lc_tensor_new(buffer, 0, shape, &tensor));
    must(lc_tensor_fill(tensor, &(lc_tensor_bytes){.memory = data, .size = size}, pool, 1));
    must(lc_graph_constant(graph, tensor, &value));
    lc_release(tensor);
    lc_release(buffer);
    return value;
}

static int vector(int length, float around) {
    float values[WIDTH];
    for (int i = 0; i < length; i++) values[i] = around + small_float();
    return constant((lc_shape){LC_F32, false, 1, length}, values, length * sizeof(float));
}

// Fills one GGUF block with random bytes, except for its floats, which get small finite values.
static void fill_unit(const lc_type *type, uint8_t *unit) {
    lc_format format = type->format;
    for (int i = 0; i < lc_unit_bytes(format); i++) unit[i] = noise();
    float value = small_float();
    uint16_t half = type->id == LC_BF16 ? lc_bits(value) >> 16 : lc_to_f16(value);
    if (format.scaling == LC_FLOATS)
        memcpy(unit, format.bits == 32 ? (void *)&value : (void *)&half, format.bits / 8);
    if (type->id == LC_TYPE_MXFP4) {
        unit[0] = 118 + unit[0] % 3; // its scale is a power of two
        return;
    }
    int n_factors = format.scaling == LC_FLOATS ? 0 : 1 + lc_has_mins(format);
    uint8_t *factors =
        lc_block_groups(format) == 2 ? unit + lc_unit_bytes(format) - 2 * n_factors : unit;
    float divisor =
        (1 << lc_code_bits(format) % 32) * (lc_unit_length(format) == LC_MAX_UNIT ? 16 : 0.5f);
    for (int i = 0; i < n_factors; i++)
        memcpy(factors + 2 * i, &(uint16_t){lc_to_f16(small_float() / divisor)}, 2);
}

static int weight(int type_id, int rows, int cols) {
    const lc_type *type = lc_type_find(type_id);
    size_t size = rows * lc_row_bytes(type->format, cols);
    uint8_t *bytes = malloc(size);
    for (size_t at = 0; at < size; at += lc_unit_bytes(type->format)) fill_unit(type, bytes + at);
    int value = constant((lc_shape){type_id, true, rows, cols}, bytes, size);
    free(bytes);
    return value;
}

static lc_call apply(lc_node node) {
    lc_call call = {.op = node.op};
    memcpy(call.arguments, node.arguments, sizeof call.arguments);
    must(lc_graph_apply(graph, &call));
    return call;
}

#define RESULTS(name, signature, ...) apply((lc_node){LC_OP_##name, .signature = {__VA_ARGS__}})
#define OP(name, signature, ...) RESULTS(name, signature, __VA_ARGS__).results[0]

// Weights are made in statements of their own, because C leaves the order of arguments open.
static int layer(int x, int table, int index, int type) {
    int norm = vector(WIDTH, 1), wq = weight(type, HEADS * HEAD, WIDTH);
    int wk = weight(type, KV_HEADS * HEAD, WIDTH), wv = weight(type, KV_HEADS * HEAD, WIDTH);
    int wo = weight(LC_F16, WIDTH, HEADS * HEAD), gate = weight(type, WIDTH, WIDTH);
    int up = weight(type, WIDTH, WIDTH);
    lc_call qkv = RESULTS(matmul, matmul, x, norm, .weight = {wq, wk, wv}, .epsilon = 1e-5);
    int heads = OP(attention, attention, qkv.results[0], qkv.results[1], qkv.results[2],
                   .table = table, .slot = index, .head_size = HEAD, .window = index % 3 * 70,
                   .scale = 1, .cap = index % 4 ? 0 : 5, .interleaved = index % 2);
    x = OP(matmul, matmul, heads, .residual = x, .weight = {wo});
    int gated = OP(matmul, matmul, x, norm, .weight = {gate, up}, .epsilon = 1e-5, .gated = true,
                   .activation = 1 + index % LC_TANH);
    // Training's kernels: the weight both ways round, and a gradient.
    int thin = weight(type, 9, WIDTH);
    int few = OP(product, product, .a = {x, gated}, .b = {thin, thin}, .transpose_b = {true, true});
    int back = OP(product, product, gated, .a = {few}, .b = {thin});
    gated = OP(norm_backward, norm_backward, x, norm, back, .epsilon = 1e-5, .centered = index % 2);
    int sum = OP(add, binary, .a = x, .b = gated);
    return OP(layer_norm, norm, sum, norm, .bias = norm, .epsilon = 1e-5);
}

// Two heads of a delta net, or for an odd index of Mamba-2, after their convolution.
static int recurrent_layer(int x, int index) {
    int in = weight(LC_F16, MIXED, WIDTH), thin = weight(LC_F32, 2, WIDTH);
    int taps = weight(LC_F32, MIXED, TAPS), bias = vector(MIXED, 0), by_head = vector(2, -0.3f);
    int out = weight(LC_F16, WIDTH, 2 * VALUE);
    lc_call both = RESULTS(matmul, matmul, x, .weight = {in, thin});
    int steps = both.results[1];
    int mixed = OP(causal_conv, causal_conv, both.results[0], taps, bias, .group = 1, .slot = index,
                   .activation = LC_SILU);
    lc_node node = {index % 2 ? LC_OP_selective_scan : LC_OP_delta_rule,
                    .recurrence = {mixed, steps, by_head, by_head, .rates = index % 2 ? 0 : steps,
                                   .skip = index % 2 ? by_head : 0, .group = 2, .slot = index,
                                   .n_key_heads = 1, .key_size = KEY}};
    int heads = apply(node).results[0];
    heads = OP(clamped_swiglu, clamped_swiglu, heads, heads, .alpha = 1.7f, .limit = 0.05f);
    heads = OP(add, binary, .a = heads, .b = OP(relu_squared, unary, heads));
    heads = OP(mul, binary, .a = heads, .b = heads, .activation = LC_SIGMOID);
    return OP(matmul, matmul, heads, .residual = x, .weight = {out});
}

// Builds a model with two recurrent layers and one of each tensor type, and returns the number of
// those.
static int build_model(void) {
    int inputs[LC_MODEL_INPUTS], n_layers = 0;
    must(lc_graph_new(&graph));
    for (int i = 0; i < LC_MODEL_INPUTS; i++)
        must(lc_graph_input(
            graph, (lc_shape){LC_I32, false, i == LC_INPUT_WANTED_ROWS ? -2 : -1, 1}, &inputs[i]));
    int embeddings = weight(LC_TYPE_Q6_K, VOCABULARY, WIDTH), frequencies = vector(HEAD / 2, 0.2f);
    int x = OP(take_rows, take_rows, embeddings, inputs[LC_INPUT_TOKENS]);
    int table = OP(rope_table, rope_table, inputs[LC_INPUT_POSITIONS], frequencies, .magnitude = 1);
    x = recurrent_layer(recurrent_layer(x, 0), 1);
    // The opaque types share one product, so one of them stands for all.
    lc_type_info type;
    for (int i = 0; lc_packed_type(i, &type); i++)
        if (lc_type_find(type.id)->format.scaling != LC_OPAQUE || type.id == LC_TYPE_Q2_0)
            x = layer(x, table, n_layers++, type.id);
    x = OP(matmul, matmul, x, .weight = {embeddings});
    must(lc_graph_output(graph, OP(silu, unary, x)));
    return n_layers;
}

static void report(int kv_type, int n_layers, int n_tokens, int n_ubatch, int n_threads) {
    static float logits[MAX_TOKENS][VOCABULARY];
    int32_t tokens[MAX_TOKENS], seq_ids[MAX_TOKENS] = {0}, drawn;
    bool wanted[MAX_TOKENS] = {0};
    for (int i = 0; i < MAX_TOKENS; i++) tokens[i] = lc_mix64(i) % VOCABULARY;
    lc_scheduler *scheduler;
    lc_context *context;
    lc_sampler *sampler;
    must(lc_scheduler_new(backend, NULL, &scheduler));
    lc_group_params groups[] = {
        {LC_GROUP_PAGED, kv_type, n_layers, n_layers, .n_heads = KV_HEADS, .head_size = HEAD},
        {LC_GROUP_RECURRENT, LC_F32, 2, 2, .slot_size = (TAPS - 1) * MIXED},
        {LC_GROUP_RECURRENT, LC_F32, 2, 2, .slot_size = STATE},
    };
    lc_context_params params = {VOCABULARY, MAX_TOKENS, .n_ubatch = n_ubatch};
    must(lc_context_new(scheduler, &params, groups, LC_COUNT(groups), &context));
    lc_forward forward = {graph, LC_DECODER, .causal = true,
                          .options = {.pool = pool, .n_threads = n_threads}};
    must(lc_context_step(context, &forward,
                         &(lc_batch){n_tokens, tokens, seq_ids, .wanted = wanted},
                         &(lc_span){logits, n_tokens * sizeof *logits}, 1));
    lc_sampling sampling = {.repeat_penalty = 1, .temperature = 0.7f, .top_p = 0.9};
    must(lc_sampler_new(VOCABULARY, &sampler));
    must(lc_sampler_draw(sampler, &(lc_draw){&sampling, logits[n_tokens - 1], .seed = 1}, 1,
                         &forward.options, &drawn));
    for (int i = 0; i < VOCABULARY; i++)
        must(isfinite(logits[n_tokens - 1][i]) ? LC_OK : LC_BAD_STATE);
    printf("%016" PRIx64 " %d\n", lc_checksum(logits, sizeof logits, 0), drawn);
    lc_release(sampler);
    lc_release(context);
    lc_release(scheduler);
}

// Prints a checksum of each opaque type's decoding of random bytes, with a random codebook.
static void report_decoders(void) {
    static uint64_t bytes[LC_MAX_UNIT * LC_PANEL / 8], codebook[1024];
    static uint32_t wide[LC_MAX_UNIT / LC_BLOCK * LC_WIDE_WORDS * LC_PANEL];
    const lc_kernels *kernels;
    must(lc_kernels_select(&kernels));
    for (int i = 0; i < LC_COUNT(bytes); i++) bytes[i] = noise();
    for (int i = 0; i < LC_COUNT(codebook); i++) codebook[i] = noise();
    lc_type_info type;
    for (int i = 0; lc_packed_type(i, &type); i++) {
        if (lc_type_find(type.id)->format.scaling != LC_OPAQUE) continue;
        if (type.codebook_size)
            must(lc_set_codebook(type.id, (lc_span){codebook, type.codebook_size}));
        kernels->widen(lc_type_find(type.id), (uint8_t *)bytes, LC_MAX_UNIT, (uint8_t *)wide);
        printf("%016" PRIx64 "\n", lc_checksum(wide, sizeof wide, 0));
    }
}

int main(int argc, char **argv) {
    if (argc != 4 || atoi(argv[1]) > MAX_TOKENS)
        return fprintf(stderr, "usage: checksums N_TOKENS N_UBATCH N_THREADS\n"), 2;
    must(lc_backend_open("cpu", &backend));
    must(lc_pool_new(1, NULL, 0, &pool));
    int n_layers = build_model();
    const int kv_types[] = {LC_F32, LC_F16, LC_Q8_0};
    for (int i = 0; i < LC_COUNT(kv_types); i++)
        report(kv_types[i], n_layers, atoi(argv[1]), atoi(argv[2]), atoi(argv[3]));
    report_decoders();
    lc_release(graph);
    lc_release(pool);
    lc_release(backend);
    return 0;
}
