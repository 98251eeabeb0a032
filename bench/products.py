"""Time matrix products by tensor type and shape, to judge a change to the kernels in seconds."""

import argparse
import time

import numpy as np

import llamacy
from llamacy import tensor as lt
from llamacy.gguf import types

# This is more than any CPU cache holds, so the weights stream from memory as a model's do.
STREAMED_BYTES = 300_000_000
MAX_COPIES = 2000


def random_weight(kind: types.TensorType, rows: int, cols: int) -> lt.QuantizedArray:
    # Bytes in this range never make a float that is infinite, NaN or subnormal.
    data = np.random.default_rng(0).integers(0x28, 0x38, (rows, kind.row_bytes(cols)), np.uint8)
    return lt.QuantizedArray(kind.name, (rows, cols), data)


def best_seconds(weight: lt.QuantizedArray, n_tokens: int, threads: int) -> float:
    """Returns the best time of one product of `n_tokens` rows with `weight`.

    With few tokens a product is bound by memory, so it is timed over many copies of the weight.
    """
    copies = min(max(1, STREAMED_BYTES // weight.data.size), MAX_COPIES) if n_tokens <= 32 else 2
    with lt.Graph() as graph, lt.Scheduler([lt.Backend("cpu")], n_threads=threads) as scheduler:
        x = graph.input("x", (n_tokens, weight.shape[1]))
        products = [lt.matmul(x, weight) for _ in range(copies)]
        for index, product in enumerate(products):
            graph.output(str(index), lt.take_rows(product, graph.constant([0])))
        given = np.random.default_rng(0).standard_normal((n_tokens, weight.shape[1]), np.float32)
        times: list[float] = []
        while sum(times) < 0.4:
            start = time.perf_counter()
            scheduler.run(graph, x=given)
            times.append(time.perf_counter() - start)
    return min(times) / copies


def shape(text: str) -> tuple[int, int]:
    rows, cols = map(int, text.split("x"))
    return rows, cols


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--types", nargs="+", type=str.lower, choices=types.SUPPORTED, default=list(types.SUPPORTED)
    )
    parser.add_argument(
        "--shapes", nargs="+", type=shape, default=[(8192, 2048)], help="rows x row length"
    )
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 512])
    parser.add_argument("-t", "--threads", type=int, default=2)
    options = parser.parse_args()

    print(f"{llamacy.cpu_info().isa}: G multiply-adds a second (GB of weights a second)")
    print(f"{'tokens':>16}", *(f"{count:>15}" for count in options.tokens))
    for rows, cols in options.shapes:
        for kind in map(types.supported, options.types):
            if cols % kind.block_length:
                print(f"{kind.name:5} needs rows that are a multiple of {kind.block_length} long")
                continue
            weight = random_weight(kind, rows, cols)
            print(f"{kind.name:5}{f'{rows}x{cols}':>11}", end="")
            for count in options.tokens:
                rate = 1e-9 / best_seconds(weight, count, options.threads)
                print(f"{rows * cols * count * rate:9.1f} ({weight.data.size * rate:4.1f})", end="")
            print(flush=True)


if __name__ == "__main__":
    main()
