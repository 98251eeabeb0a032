// Copies or clears memory, 16 bytes a thread.
FUNCTION void run() {
    uint i = GROUP * LC_GROUP_SIZE + THREAD;
    address offset = address(i) * 16u;
    if (i < p.count)
        store_words4(p.result + offset, p.from == 0u ? uvec4(0u) : load_words4(p.from + offset));
}
