// RMS norm, or layer norm if `centered`. A workgroup has one row.
FUNCTION void run() {
    address x = element(p.x, GROUP, p.cols, 0u);
    float mean = 0.f, squares = 0.f;
    if (p.centered != 0u) {
        for (uint i = THREAD; i < p.cols; i += LC_GROUP_SIZE) mean += load_float(x + 4u * i);
        mean = group_sum(mean) / float(p.cols);
    }
    for (uint i = THREAD; i < p.cols; i += LC_GROUP_SIZE) {
        float value = load_float(x + 4u * i) - mean;
        squares += value * value;
    }
    float scale = inversesqrt(group_sum(squares) / float(p.cols) + p.epsilon);
    for (uint i = THREAD; i < p.cols; i += LC_GROUP_SIZE) {
        float value = (load_float(x + 4u * i) - mean) * scale * load_float(p.weight + 4u * i);
        if (p.bias != 0u) value += load_float(p.bias + 4u * i);
        store_float(element(p.result, GROUP, p.cols, i), value);
    }
}
