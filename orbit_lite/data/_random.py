"""Randomness as a pure function of a key and a counter, so that any place can be sought.

It is all integer arithmetic of our own: no NumPy upgrade can change an order.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from orbit_lite._arrays import Array

_U64 = np.uint64
_STRIDE = _U64(0x9E3779B97F4A7C15)
_MULTIPLIERS = _U64(0xBF58476D1CE4E5B9), _U64(0x94D049BB133111EB)
_HALF = _U64(32)
# A Feistel network needs many rounds to be uniform on a few elements; sorting is exactly so.
_SORT_UP_TO = 64
# Two rounds cut the bias between pairs of positions by the size of a half, here down to 2**-20.
_BIAS_BITS = 20
_MIN_ROUNDS = 6
_DRAWS_AT_ONCE = 512


def _hash(keys: Any, counters: Array) -> Array:
    """The output function of SplitMix64, at a place in the stream that the key starts."""
    bits = keys + (counters.astype(_U64) + _U64(1)) * _STRIDE
    bits = (bits ^ (bits >> _U64(30))) * _MULTIPLIERS[0]
    bits = (bits ^ (bits >> _U64(27))) * _MULTIPLIERS[1]
    hashed: Array = bits ^ (bits >> _U64(31))
    return hashed


def make_key(*parts: int | str) -> int:
    """Folds names and integers of any size into 64 bits."""
    text = "/".join(map(str, parts)).encode()
    key = np.zeros(1, _U64)
    for word in np.frombuffer(text + b"\0" * (-len(text) % 8), "<u8"):
        key = _hash(key, np.array([word]))
    return int(key[0])


def draws(key: int, pass_index: int, start: int) -> Iterator[int]:
    """Yields the 64-bit draws of one pass, from number `start` on."""
    pass_key = _hash(_U64(key), np.array([pass_index]))
    for first in itertools.count(start, _DRAWS_AT_ONCE):
        yield from _hash(pass_key, first + np.arange(_DRAWS_AT_ONCE)).tolist()


def generator(key: int, pass_index: int, position: int) -> "np.random.Generator":
    # Words of a fixed width: NumPy would encode (2**32, 0) and (0, 1, 0) alike.
    words = np.array([key, pass_index, position], "<u8").view("<u4")
    return np.random.Generator(np.random.PCG64(words))


def permute(positions: Array, length: int, key: int, passes: Array) -> Array:
    """Sends each position through the permutation of `range(length)` that its pass has."""
    keys = _hash(_U64(key), passes)
    if length <= _SORT_UP_TO:
        distinct, rows = np.unique(keys, return_inverse=True)
        orders = np.argsort(_hash(distinct[:, None], np.arange(length)), axis=1, kind="stable")
        return orders[rows, positions].astype(np.int64)
    values = _feistel(positions.astype(_U64), length, keys)
    # The network permutes a slightly larger range. Following a cycle leads back into ours.
    outside = np.flatnonzero(values >= _U64(length))
    while outside.size:
        values[outside] = _feistel(values[outside], length, keys[outside])
        outside = outside[values[outside] >= _U64(length)]
    return values.view(np.int64)


def _feistel(values: Array, length: int, keys: Array) -> Array:
    """Splits values into a high and a low digit, and adds a hash of each to the other in turn."""
    bits = (length - 1).bit_length() // 2
    shift, mask, radix = _U64(bits), _U64(2**bits - 1), _U64(-(-length >> bits))
    high, low = values >> shift, values & mask
    for turn in range(0, max(_MIN_ROUNDS, 2 * -(-_BIAS_BITS // bits)), 2):
        low += _round_hash(high, keys, turn)
        low &= mask
        step = _round_hash(low, keys, turn + 1)
        step *= radix
        step >>= _HALF
        high += step
        np.minimum(high, high - radix, out=high)  # A remainder: what is too small wraps around.
    result: Array = high << shift | low
    return result


def _round_hash(digits: Array, keys: Array, turn: int) -> Array:
    """32 random bits for each digit."""
    bits: Array = digits + _U64(turn << 40)
    bits ^= keys
    bits *= _MULTIPLIERS[0]
    bits ^= bits >> _HALF
    bits *= _MULTIPLIERS[1]
    bits >>= _HALF
    return bits
