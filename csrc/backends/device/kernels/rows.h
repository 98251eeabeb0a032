// Loads four floats of a row from `column`, which is a multiple of 4. Past its end they are 0.
FUNCTION vec4 load_four(address row, uint column, uint cols) {
    if (cols % 4u == 0u)
        return column < cols ? as_floats(load_words4(row + 4u * column)) : vec4(0.f);
    vec4 x;
    for_unrolled (uint i = 0u; i < 4u; i++)
        x[i] = column + i < cols ? load_float(row + 4u * (column + i)) : 0.f;
    return x;
}
