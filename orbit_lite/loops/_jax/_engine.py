"""Runs a runner's steps as compiled programs, which it traces as it meets new kinds of batch."""

import collections
import warnings
from collections.abc import Callable
from typing import Any

from orbit_lite import _context, _state
from orbit_lite.errors import FailedPreconditionError, OrbitWarning
from orbit_lite.loops._environment import Environment
from orbit_lite.loops._feed import Feed
from orbit_lite.loops._jax import _variables
from orbit_lite.loops._jax._flight import Flight, changed_between_steps, inputs_of
from orbit_lite.loops._jax._program import Program
from orbit_lite.loops._jax._staging import Block, NeedsBatch, Stager, Supply
from orbit_lite.loops._jax._trace import NeedsVariable, Trace
from orbit_lite.loops._python import end_data
from orbit_lite.loops._supervision import Pause, Supervision
from orbit_lite.variable import Variable

_TRACES_BEFORE_WARNING = 5
_FIRST_BLOCK = 48
_GROWTH = 3


class CompiledSteps:
    def __init__(self, runner: Any, method: str, loops: bool, splits_summaries: bool) -> None:
        self._runner = runner
        self._method = method
        self._loops = loops
        self._splits_summaries = splits_summaries
        self._retraces = 0
        self._forget()

    def _forget(self) -> None:
        self._environment = Environment(self._runner)
        # For each kind of supply its trace, or whether the step took a batch before it ran out.
        self._traces: dict[Any, Trace | bool] = {}
        self._programs: dict[tuple[Any, bool], Program] = {}
        # The cursor of each `next` in a step, once a trace has shown them.
        self._places: list[int] | None = None
        self._most_ahead = 1
        self._shapes: list[list[str]] = []
        self._data_layout: Any = None

    def run(
        self,
        feed: Feed,
        counter: _context.Clock,
        count: int,
        pause: Pause,
        supervision: Supervision,
        consume: Callable[[Any], None] | None,
    ) -> None:
        """As `run_steps`."""
        feed.count_with(counter)
        stager, flight = Stager(feed), Flight(counter, self._name_of, consume)
        self._check_still_valid([cursor.name for cursor in stager.cursors], consume is not None)
        context = _context.current()
        self._counts_steps = context.clock is counter
        self._sink: Any = context.sink
        self._supervision, self._keeps_outputs = supervision, consume is not None
        for known in self._known_traces():
            self._require_saved(known)
        end = counter.step + count if count > 0 else 2**62
        try:
            self._launch_all(stager, flight, counter, end, pause)
        finally:
            stager.give_back()
            flight.land()
        if consume is not None and (name := self._environment.changed()):
            raise changed_between_steps(f"`{name}`")

    def _launch_all(
        self, stager: Stager, flight: Flight, counter: _context.Clock, end: int, pause: Pause
    ) -> None:
        key = program = None
        # The device idles while the first block is staged, so that one is small.
        ahead = min(_FIRST_BLOCK, self._most_ahead)
        while counter.step < end:
            supply = stager.next_step(self._places or [], min(ahead, end - counter.step))
            if supply.key != key or self._splits_summaries:
                trace = self._traces.get(supply.key) or self._trace(supply, flight)
                if not isinstance(trace, Trace):
                    flight.land()
                    supply.mark_takers()
                    end_data(stager.feed, took_a_batch=trace)
                    return
                key, (program, most) = supply.key, self._program(trace, supply, counter.step)
                self._most_ahead = program.capacity
            assert program is not None
            if self._loops:
                limit = min(most, max(ahead, _FIRST_BLOCK), end - counter.step)
                self._launch_block(program, supply, limit, flight)
                ahead = min(_GROWTH * max(ahead, 1), self._most_ahead)
            else:
                flight.launch(program, supply.leaves, 1)
                ahead = self._most_ahead
                if pause.armed and pause.is_due():
                    return

    def _launch_block(self, program: Program, first: Supply, limit: int, flight: Flight) -> None:
        # Of a program's last two blocks, only the later can still be on the device.
        block = Block(first, program.capacity, program.blocks[0])
        program.blocks = [program.blocks[1], block]
        try:
            first.stager.fill(block, self._places or [], limit)
        finally:  # If the data fails, the steps before that still run, as they do in Python.
            flight.launch(program, block.arrays(), block.count)

    def _program(self, trace: Trace, supply: Supply, step: int) -> tuple[Program, int]:
        """The program for the next step, and the most steps that it may run at once."""
        records, most = self._records(trace), 2**62
        if records and self._splits_summaries:
            quiet_steps = -(step + 1) % self._sink.interval
            records, most = not quiet_steps, quiet_steps or 1
        if (supply.key, records) not in self._programs:
            self._programs[supply.key, records] = Program(
                trace,
                inputs_of(trace, self._name_of)[0],
                supply.leaves,
                loops=self._loops,
                counts_steps=self._counts_steps,
                with_summaries=records,
            )
        program = self._programs[supply.key, records]
        if self._keeps_outputs and trace.assigned:  # eval_reduce may read each step's Variables.
            program.queue = most = 1
        return program, min(most, program.capacity)

    def _records(self, trace: Trace) -> bool:
        if self._sink is None or not trace.summaries:
            return False
        return not self._counts_steps or bool(self._sink.has_interval(trace.summaries[0][0]))

    def _check_still_valid(self, cursor_names: list[str], keeps_outputs: bool) -> None:
        traces = self._known_traces()
        changed = self._environment.changed()
        for variable, constants in (item for trace in traces for item in trace.constants.items()):
            if constants and constants != _variables.flatten(variable._value)[1]:
                changed = self._name_of(variable)
        if changed:
            self._retraces += 1
            if self._retraces == _TRACES_BEFORE_WARNING:
                _warn(
                    f"{self._method} keeps being compiled anew, because it reads `{changed}`, "
                    "which keeps changing. Make that an ol.Variable."
                )
        if changed or (cursor_names, keeps_outputs) != self._data_layout:
            self._forget()
            self._data_layout = cursor_names, keeps_outputs

    def _trace(self, supply: Supply, flight: Flight) -> Trace | bool:
        """Takes more batches into `supply` until it has all that the step asks for."""
        if supply.key in self._traces or supply.is_empty:
            return self._traces.get(supply.key, False)
        flight.land()
        slots = _state.search(_state.Grouping({"self": self._runner})).slots
        known = [slot.target for slot in slots if isinstance(slot.target, Variable)]
        known += [v for t in self._known_traces() for v in t.read_variables]
        while True:
            trace, ran_out = Trace(self._name_of), False
            try:
                ran_out = self._run_trace(trace, supply, list(dict.fromkeys(known)))
            except NeedsVariable as need:
                known.append(need.variable)
                continue
            except NeedsBatch:
                pass
            else:
                if ran_out or not self._lacking(trace, supply):
                    break
            self._require_same_calls(trace, supply)
            supply.stager.take(self._lacking(trace, supply), supply)
        if ran_out or supply.is_empty:
            self._traces[supply.key] = took = any(
                structure is not None and trace.asked[place] for place, structure in supply.parts
            )
            return took
        if not trace.ran_out:
            self._require_same_calls(trace, supply)
            self._places = [place for place, _ in supply.parts]
        self._accept(trace, supply)
        return trace

    def _run_trace(self, trace: Trace, supply: Supply, variables: list[Variable]) -> bool:
        """Returns whether the step ran out of data."""
        try:
            with self._environment.tracing():
                step = getattr(self._runner, self._method)
                trace.run(step, supply, variables, self._keeps_outputs)
        except (StopIteration, RuntimeError) as error:
            cause = error.__cause__ if type(error) is RuntimeError else error
            if not (trace.ran_out and isinstance(cause, StopIteration)):
                self._forget()
                raise
            return True
        except Exception:
            self._forget()
            raise
        return False

    @staticmethod
    def _lacking(trace: Trace, supply: Supply) -> list[int]:
        ended = {place for place, structure in supply.parts if structure is None}
        lacking = trace.asked - collections.Counter(place for place, _ in supply.parts)
        return [place for place in lacking.elements() if place not in ended]

    def _require_same_calls(self, trace: Trace, supply: Supply) -> None:
        if self._places is not None and trace.asked != collections.Counter(self._places):
            raise FailedPreconditionError(
                f"The compiled {self._method} calls `next` {trace.asked.total()} times for batches "
                f"of {', '.join(supply.describe())}, but {len(self._places)} times for others. "
                "Make the same calls in every step."
            )

    def _require_saved(self, trace: Trace) -> None:
        for variable in trace.assigned:
            if not self._supervision.is_saved(variable):
                raise FailedPreconditionError(
                    f"{self._name_of(variable)} is assigned by the compiled step, but no "
                    "checkpoint holds it, so a resumed run would differ. Make it an attribute of "
                    "the trainer, or name it in the Checkpoint."
                )

    def _known_traces(self) -> list[Trace]:
        return [trace for trace in self._traces.values() if isinstance(trace, Trace)]

    def _accept(self, trace: Trace, supply: Supply) -> None:
        self._require_saved(trace)
        self._traces[supply.key] = trace
        self._shapes.append(supply.describe())
        if len(self._shapes) == _TRACES_BEFORE_WARNING:
            columns = zip(*self._shapes, strict=False)
            changing = next((kinds for kinds in columns if len(set(kinds)) > 1), ["its structure"])
            _warn(
                f"{self._method} keeps being compiled anew, because the shape of its batch keeps "
                f"changing: {', '.join(changing)}. Use batch(size, pad=True), and pad sequences to "
                "a fixed length."
            )

    def _name_of(self, variable: Variable) -> str:
        name = self._environment.name_of(variable)
        return "A Variable" if name is None else f"The Variable `{name}`"


def _warn(message: str) -> None:
    warnings.warn(message, OrbitWarning, stacklevel=2)
