// Running a split: its uploads, ops and downloads are one submission.
#include "backends/device/translation.h"
#include "quant/types.h"

static lc_translator *const TRANSLATORS[LC_OP_COUNT] = {
    [LC_OP_copy] = lc_translate_unary,
    [LC_OP_silu] = lc_translate_unary,
    [LC_OP_gelu] = lc_translate_unary,
    [LC_OP_gelu_tanh] = lc_translate_unary,
    [LC_OP_relu] = lc_translate_unary,
    [LC_OP_tanh] = lc_translate_unary,
    [LC_OP_sigmoid] = lc_translate_unary,
    [LC_OP_relu_squared] = lc_translate_unary,
    [LC_OP_add] = lc_translate_binary,
    [LC_OP_mul] = lc_translate_binary,
    [LC_OP_scale] = lc_translate_scale,
    [LC_OP_take_rows] = lc_translate_take_rows,
    [LC_OP_replace_rows] = lc_translate_replace_rows,
    [LC_OP_split] = lc_translate_split,
    [LC_OP_rms_norm] = lc_translate_norm,
    [LC_OP_layer_norm] = lc_translate_norm,
    [LC_OP_matmul] = lc_translate_matmul,
    [LC_OP_route] = lc_translate_route,
    [LC_OP_expert_ffn] = lc_translate_expert_ffn,
    [LC_OP_rope_table] = lc_translate_rope_table,
    [LC_OP_rope] = lc_translate_rope,
    [LC_OP_attention] = lc_translate_attention,
    [LC_OP_store_kv] = lc_translate_attention,
};

bool lc_op_on_devices(int op) { return op >= 0 && op < LC_OP_COUNT && TRANSLATORS[op]; }

// The staging buffer holds the fault word, then the downloads in order, and then the uploads.
enum { DOWNLOADS_START = LC_ALIGNMENT };

static size_t bytes_of(const lc_run *run, int value) {
    return lc_dense_size(run->graph->values[value].shape, run->symbols);
}

static bool goes_to_host(const lc_value *value) {
    return value->role == LC_OUTPUT || value->first_use[LC_HOST] != LC_UNUSED;
}

// Returns the offset at which the downloads end. If `staged` is set, it also copies them from there
// to their host addresses.
static size_t collect_downloads(const lc_run *run, const char *staged) {
    size_t offset = DOWNLOADS_START;
    for (int n = run->first_node; n < run->end_node; n++) {
        const lc_node *node = &run->graph->nodes[n];
        for (const int *value = node->results; value < node->results + node->n_results; value++) {
            if (!goes_to_host(&run->graph->values[*value])) continue;
            size_t size = bytes_of(run, *value);
            if (staged && size) memcpy(run->host_addresses[*value], staged + offset, size);
            offset += lc_round_up(size, LC_ALIGNMENT);
        }
    }
    return offset;
}

lc_status lc_upload(lc_translation *t, uint64_t to, size_t size, void **staged) {
    const lc_allocation *staging = &t->stream->staging;
    size_t offset = t->staging_needed;
    t->staging_needed += lc_round_up(size, LC_ALIGNMENT);
    *staged = t->staging_needed <= staging->size ? staging->mapped + offset : NULL;
    return lc_stream_add_copy(t->stream, to, staging->address + offset, size);
}

static lc_status upload_operands(lc_translation *t) {
    const lc_graph *graph = t->run->graph;
    for (int i = 0; i < t->node->n_operands; i++) {
        int index = t->node->arguments[i].integer;
        if (index == LC_ABSENT) continue;
        const lc_value *value = &graph->values[index];
        if (value->shape.packed && lc_type_find(value->shape.type)->format.scaling == LC_OPAQUE)
            return lc_fail(LC_UNSUPPORTED, "a device has no kernels for %s",
                           lc_type_find(value->shape.type)->name);
        if (value->tensor || value->made_on_device ||
            value->first_use[LC_DEVICE] != t->node - graph->nodes)
            continue;
        void *staged;
        size_t size = bytes_of(t->run, index);
        LC_TRY(lc_upload(t, (uint64_t)t->run->addresses[index], size, &staged));
        if (staged && size) memcpy(staged, t->run->host_addresses[index], size);
    }
    return LC_OK;
}

static lc_status translate(lc_translation *t) {
    const lc_run *run = t->run;
    uint64_t download = t->stream->staging.address + DOWNLOADS_START;
    t->stream->n_launches = 0;
    t->staging_needed = collect_downloads(run, NULL);
    for (int n = run->first_node; n < run->end_node; n++) {
        const lc_node *node = t->node = &run->graph->nodes[n];
        if (!TRANSLATORS[node->op])
            return lc_fail(LC_UNSUPPORTED, "a device has no kernel for %s", lc_op_name(node->op));
        LC_TRY(upload_operands(t));
        t->scratch_used = t->scratch_kept;
        if (lc_node_rows(run, node)) LC_TRY(TRANSLATORS[node->op](t));
        for (const int *value = node->results; value < node->results + node->n_results; value++) {
            if (!goes_to_host(&run->graph->values[*value])) continue;
            LC_TRY(lc_stream_add_copy(t->stream, download, (uint64_t)run->addresses[*value],
                                      bytes_of(run, *value)));
            download += lc_round_up(bytes_of(run, *value), LC_ALIGNMENT);
        }
    }
    return LC_OK;
}

static lc_status translate_to_fit(lc_device *device, const lc_run *run, lc_workspace *workspace) {
    for (size_t scratch = 0, staging = DOWNLOADS_START;;) {
        LC_TRY(lc_buffer_reserve(&device->base, &workspace->scratch, scratch));
        LC_TRY(lc_stream_reserve(device, workspace->stream, staging));
        lc_translation t = {run, .stream = workspace->stream,
                            .scratch = (uint64_t)workspace->scratch->data};
        LC_TRY(translate(&t));
        scratch = t.scratch_needed;
        staging = t.staging_needed;
        if (scratch <= workspace->scratch->size && staging <= t.stream->staging.size) return LC_OK;
    }
}

static lc_status run_nodes(lc_device *device, const lc_run *run, lc_workspace *workspace) {
    lc_stream *stream = workspace->stream;
    LC_TRY(translate_to_fit(device, run, workspace));
    LC_TRY(lc_device_lock(device));
    lc_status status = lc_stream_wait(device, device->transfers, NULL);
    LC_TRY(lc_device_unlock(device, status == LC_OK ? lc_stream_compile(device, stream) : status));
    volatile uint32_t *fault = (uint32_t *)stream->staging.mapped;
    *fault = 0;
    LC_TRY(lc_stream_submit(device, stream));
    LC_TRY(lc_stream_wait(device, stream, run->control));
    if (*fault) return lc_fail_index();
    collect_downloads(run, stream->staging.mapped);
    return LC_OK;
}

lc_status lc_device_run(lc_backend *backend, const lc_run *run, lc_workspace *workspace) {
    lc_device *device = (lc_device *)backend;
    LC_TRY(lc_device_lock(device));
    LC_TRY(lc_device_unlock(device,
                            workspace->stream ? LC_OK : lc_stream_new(device, &workspace->stream)));
    lc_profile *profile = run->control->options.profile;
    if (!profile) return run_nodes(device, run, workspace);
    // To be timed, each node is a submission of its own.
    for (lc_run one = *run; one.first_node < run->end_node; one.first_node++) {
        int64_t start = lc_nanoseconds();
        one.end_node = one.first_node + 1;
        LC_TRY(run_nodes(device, &one, workspace));
        profile->nanoseconds[run->graph->nodes[one.first_node].op] += lc_nanoseconds() - start;
    }
    return LC_OK;
}
