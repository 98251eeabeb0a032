# The inner loop of byte-pair encoding. llamacy/tokenizer/bpe.py says why it is ours.

cdef struct Symbol:  # a token of a word that is being merged
    int32_t token  # -1 once it has been merged into the one before it
    Py_ssize_t previous  # its neighbours; -1 at either end of the word
    Py_ssize_t following

cdef struct Pair:  # two neighbouring symbols that can merge
    int64_t rank
    Py_ssize_t left
    int32_t first  # their tokens, by which a pair that has since changed is known
    int32_t second


cdef inline bint goes_first(Pair a, Pair b) noexcept:
    return a.rank < b.rank or (a.rank == b.rank and a.left < b.left)


cdef void heap_push(Pair *heap, Py_ssize_t size, Pair pair) noexcept:
    cdef Py_ssize_t at = size
    while at > 0 and goes_first(pair, heap[(at - 1) >> 1]):
        heap[at] = heap[(at - 1) >> 1]
        at = (at - 1) >> 1
    heap[at] = pair


cdef Pair heap_pop(Pair *heap, Py_ssize_t size) noexcept:
    cdef Pair first = heap[0], last = heap[size - 1]
    cdef Py_ssize_t at = 0, child = 1
    while child < size - 1:
        child += child + 1 < size - 1 and goes_first(heap[child + 1], heap[child])
        if not goes_first(heap[child], last):
            break
        heap[at] = heap[child]
        at, child = child, 2 * child + 1
    heap[at] = last
    return first


@cython.final
cdef class BytePairEncoder:
    """Encodes words by merging: the pair of lowest rank first, and of equals the leftmost.

    `merges` lists the pairs by rank, each with a space inside. Where it is None, as in
    SentencePiece, any two tokens that spell a third can merge if all three have a rank in
    `token_ranks`, and the rank is that of the third. No merge makes a token that is `special`.
    With `whole_words`, a word that is an ordinary token is not merged. A character that is no
    token becomes the `byte_tokens` of its UTF-8, or else a run of them becomes `unknown`. Ranks
    and tokens that do not exist are -1.
    """

    cdef StringTable tokens, merges
    cdef const int64_t[::1] token_ranks
    cdef set special
    cdef list byte_tokens
    cdef int32_t unknown
    cdef bint whole_words

    def __cinit__(
        self,
        StringTable tokens not None,
        StringTable merges,
        const int64_t[::1] token_ranks not None,
        set special not None,
        list byte_tokens not None,
        int32_t unknown,
        bint whole_words,
    ):
        self.tokens, self.merges, self.token_ranks = tokens, merges, token_ranks
        self.special, self.whole_words = special, whole_words
        self.byte_tokens, self.unknown = byte_tokens, unknown

    def encode(self, str word not None):
        """Returns the ids of a word."""
        cdef int32_t token = self.tokens.find(word) if self.whole_words else -1
        if token >= 0 and token not in self.special:
            return [token]
        cdef list ids = self.characters(word)
        cdef Py_ssize_t count = len(ids), i
        # Each merge takes one pair from the heap and adds at most two.
        cdef Pair *heap = <Pair *>PyMem_Malloc(2 * count * sizeof(Pair))
        cdef Symbol *symbols = <Symbol *>PyMem_Malloc(count * sizeof(Symbol))
        try:
            if heap == NULL or symbols == NULL:
                raise MemoryError
            for i in range(count):
                symbols[i] = Symbol(ids[i], i - 1, i + 1 if i + 1 < count else -1)
            self.merge(symbols, count, heap)
            return [symbols[i].token for i in range(count) if symbols[i].token >= 0]
        finally:
            PyMem_Free(heap)
            PyMem_Free(symbols)

    cdef list characters(self, str word):
        """Returns the tokens from which merging starts."""
        cdef list ids = [], fallback
        cdef Py_UCS4 character
        cdef int32_t token
        for character in word:
            token = self.tokens.slot(&character, 1)[0]
            if token >= 0 and not (self.whole_words and token in self.special):
                ids.append(token)
                continue
            fallback = [self.byte_tokens[byte] for byte in (<str>character).encode()]
            if -1 not in fallback:
                ids += fallback
            elif self.unknown >= 0 and ids[-1:] != [self.unknown]:
                ids.append(self.unknown)
        return ids

    cdef int merge(self, Symbol *symbols, Py_ssize_t count, Pair *heap) except -1:
        cdef Py_ssize_t size = 0, left, right
        cdef int32_t token
        cdef Pair pair
        for left in range(count):
            size = self.push_pair(symbols, left, heap, size)
        while size > 0:
            pair = heap_pop(heap, size)
            size -= 1
            left, right = pair.left, symbols[pair.left].following
            if symbols[left].token != pair.first or right < 0:
                continue
            if symbols[right].token != pair.second:
                continue
            token = self.find_pair(self.tokens, pair.first, pair.second, False)
            if token < 0:
                made = self.tokens.strings[pair.first] + self.tokens.strings[pair.second]
                raise errors.ModelFileError(
                    f"the vocabulary is inconsistent: a merge makes {made!r}, which is no token"
                )
            if token in self.special:
                continue
            symbols[left].token, symbols[right].token = token, -1
            symbols[left].following = symbols[right].following
            if symbols[left].following >= 0:
                symbols[symbols[left].following].previous = left
            size = self.push_pair(symbols, symbols[left].previous, heap, size)
            size = self.push_pair(symbols, left, heap, size)
        return 0

    cdef Py_ssize_t push_pair(
        self, const Symbol *symbols, Py_ssize_t left, Pair *heap, Py_ssize_t size
    ) except -1:
        """Puts a symbol and the next on the heap if they can merge. Returns the heap's size."""
        if left < 0 or symbols[left].following < 0:
            return size
        cdef int32_t first = symbols[left].token, second = symbols[symbols[left].following].token
        cdef int64_t rank = self.rank(first, second)
        if rank < 0:
            return size
        heap_push(heap, size, Pair(rank, left, first, second))
        return size + 1

    cdef int64_t rank(self, int32_t first, int32_t second) except -2:
        if self.merges is not None:
            return self.find_pair(self.merges, first, second, True)
        cdef int32_t token = self.find_pair(self.tokens, first, second, False)
        cdef Py_ssize_t cut = len(<str>self.tokens.strings[first])
        if token < 0 or cut > 255:
            return -1
        if min(self.token_ranks[first], self.token_ranks[second], self.token_ranks[token]) < 0:
            return -1
        return self.token_ranks[token] * 256 + 255 - cut  # of two ways, the longer start wins

    cdef int32_t find_pair(
        self, StringTable table, int32_t first, int32_t second, bint spaced
    ) except -2:
        """Returns the index in a table of two tokens written one after the other, or -1."""
        cdef str left = <str>self.tokens.strings[first], right = <str>self.tokens.strings[second]
        if len(left) + len(right) > table.longest:
            return -1
        cdef Py_ssize_t end = copy_code_points(left, table.key_buffer, 0)
        table.key_buffer[end] = " "
        return table.slot(
            table.key_buffer, copy_code_points(right, table.key_buffer, end + spaced)
        )[0]
