"""The stage that groups elements."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from orbit_lite._arrays import Array
from orbit_lite.data._plan import BLOCK_SIZE, MAX_POSITION, Block, Plan
from orbit_lite.data._scope import Scope
from orbit_lite.data._stacking import pad, stack
from orbit_lite.data._stage import ENDLESS, Cursor, Stage


class Batch(Stage):
    name = "batch"
    advice = (
        "call batch() before map(), so that over arrays a batch is one gather and the function "
        "runs once a batch"
    )

    def __init__(self, upstream: Stage, rows: int, drop_remainder: bool, pad: bool) -> None:
        super().__init__(upstream)
        self.rows = rows
        self.drop_remainder = drop_remainder
        self.pad = pad

    @property
    def settings(self) -> dict[str, Any]:
        return {"size": self.rows, "drop_remainder": self.drop_remainder, "pad": self.pad}

    def _length(self) -> float | None:
        length = self.upstream.length
        if length is None or length == ENDLESS:
            return length
        return length // self.rows if self.drop_remainder else -(-length // self.rows)

    def _read(self, scope: Scope, plan: Plan) -> Iterator[Any]:
        expand, batches_a_block = scope.work(self, self._rows_of), max(1, BLOCK_SIZE // self.rows)

        def blocks() -> Iterator[Block]:
            for block in plan.blocks():
                for start in range(0, len(block.positions), batches_a_block):
                    yield expand(block.select(slice(start, start + batches_a_block)))

        gathers = self.upstream.gathers
        upstream = self.upstream.read(scope, Plan(blocks, grouped=gathers, borrowed=True))
        sizes = (size for block in plan.blocks() for size in self._sizes(block).tolist())
        if gathers:
            return map(scope.work(self, self._padded), upstream, sizes) if self.pad else upstream
        groups = (list(itertools.islice(upstream, size)) for size in sizes)
        return map(scope.work(self, self._stacked), groups)

    def _sizes(self, batches: Block) -> Array:
        left = min(self.upstream.size, MAX_POSITION) - batches.positions * self.rows
        sizes: Array = np.minimum(left, self.rows)
        return sizes

    def _first_rows(self, batches: Block) -> Array:
        return batches.positions * self.rows

    def _rows_of(self, batches: Block) -> Block:
        sizes = self._sizes(batches)
        starts_in_block = np.cumsum(sizes) - sizes
        positions = np.repeat(self._first_rows(batches) - starts_in_block, sizes)
        positions += np.arange(len(positions))
        passes, orders = np.repeat(batches.passes, sizes), np.repeat(batches.orders, sizes)
        return Block(positions, passes, orders, sizes if self.upstream.gathers else None)

    def _open(self, scope: Scope, pass_index: int, mark: Any) -> Cursor:
        upstream = self.upstream.open(scope, pass_index, mark)
        stacked, fewest = scope.work(self, self._stacked), self.rows if self.drop_remainder else 1

        def batches() -> Iterator[Any]:
            while len(group := list(itertools.islice(upstream.elements, self.rows))) >= fewest:
                yield stacked(group)

        return Cursor(batches(), upstream.mark)

    def _stacked(self, group: list[Any]) -> Any:
        return self._padded(stack(group), len(group)) if self.pad else stack(group)

    def _padded(self, batch: Any, size: int) -> tuple[Any, Array]:
        mask = np.arange(self.rows) < size
        return (batch if size == self.rows else pad(batch, self.rows - size)), mask
