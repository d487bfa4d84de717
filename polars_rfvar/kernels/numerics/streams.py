"""Random numbers (SplitMix64), so that a seed gives one forest on every machine and version."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from polars_rfvar.kernels.compiler.jit import as_int, inlined, kernel
from polars_rfvar.kernels.compiler.pointers import Pointer, raw

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def derive(seed: int, *purpose: object) -> int:
    """Make the seed of an unrelated stream, named by `purpose`."""
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@inlined
def mix(bits: np.uint64) -> np.uint64:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inlined
def start(stream: Pointer, seed: int, index: int) -> None:
    """Point `stream`, one uint64, at the `index`th stream of `seed`."""
    stream[0] = mix(np.uint64(seed) + mix(np.uint64(index) + _GOLDEN))


@inlined
def below(stream: Pointer, bound: int) -> int:
    """Draw an integer from [0, bound), for a bound under 2**27."""
    stream[0] += _GOLDEN
    return as_int(((mix(stream[0]) >> np.uint64(27)) * np.uint64(bound)) >> np.uint64(37))


@inlined
def shuffle(stream: Pointer, items: Pointer, first: int, stop: int, size: int) -> None:
    """Fill `items[first:stop]` with a random draw from `items[first:size]`, by swaps."""
    for position in range(first, stop):
        other = position + below(stream, size - position)
        items[position], items[other] = items[other], items[position]


@kernel
def hash_rows(codes: NDArray[np.int32], hashes: NDArray[np.uint64]) -> None:
    """Hash each row of a matrix."""
    n_rows, n_columns = codes.shape
    cells = raw(codes)
    for row in range(n_rows):
        total = np.uint64(0)
        for column in range(n_columns):
            total += mix(np.uint64((column << 32) + cells[row * n_columns + column]) + _GOLDEN)
        hashes[row] = mix(total)
