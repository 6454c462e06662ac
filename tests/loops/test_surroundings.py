"""The Python values around a compiled step: what is noticed, and what is no cause for alarm."""

import importlib
import itertools
import sys
import types

import numpy as np
import pytest

import orbit_lite as ol
from orbit_lite.errors import FailedPreconditionError
from tests.loops.steps import gatherer_of, trainer_of

jax = pytest.importorskip("jax")
jnp = jax.numpy
ONES = ol.Dataset.range(1, 2).repeat()
NEIGHBOUR = """
import numpy as np
RNG, SCALE = np.random.default_rng(0), 1
def noise(): return RNG.normal()
def scaled(x): return SCALE * x
"""


@pytest.fixture
def neighbour(tmp_path, monkeypatch):
    """A module of the user's, outside the trainer's package."""
    (tmp_path / "neighbour.py").write_text(NEIGHBOUR)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("neighbour")
    del sys.modules["neighbour"]


def started_generator():
    def draws(rng):
        while True:
            yield rng.normal()

    generator = draws(np.random.default_rng(0))
    next(generator)
    return generator


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (itertools.count, next),
        (lambda: itertools.cycle([1, 2, 3]), next),
        (lambda: map(abs, range(9)), next),
        (started_generator, next),
        (lambda: [].append, lambda append: append(1)),
        (lambda: np.random.default_rng(0).normal, lambda draw: draw()),
        (lambda: lambda log=[]: log.append(1), lambda function: function()),
    ],
)
def test_state_behind_iterators_methods_and_defaults_is_not_frozen(compiled, make, use):
    trainer = trainer_of(lambda self, it: (next(it), use(self.thing)), ONES, compiled, thing=make())
    with pytest.raises(FailedPreconditionError, match=r"self\.thing|`log`"):
        trainer.train(2)


def test_a_draw_in_another_module_of_the_users_is_an_error(compiled, neighbour):
    with pytest.raises(FailedPreconditionError, match=r"draws from neighbour\.RNG"):
        trainer_of(lambda self, it: next(it) + neighbour.noise(), ONES, compiled).train(1)


def test_a_change_to_another_module_of_the_users_takes_effect(mode, neighbour):
    by_global = eval(
        "lambda x: neighbour.SCALE * x", {"neighbour": neighbour, "__name__": __name__}
    )
    for scaled in neighbour.scaled, by_global, lambda x: neighbour.SCALE * x:
        evaluator = gatherer_of(lambda self, it: self.scaled(next(it)), [1], mode, scaled=scaled)
        for neighbour.SCALE in 1, 10:
            assert evaluator.evaluate() == [neighbour.SCALE]


def test_a_change_behind_an_optimizers_schedule_or_a_base_class_takes_effect(mode):
    optax = pytest.importorskip("optax")

    class Base:
        scale = 1.0

    def step(self, iterator):
        gradient = jnp.float32(self.settings.scale) * next(iterator)
        return self.optimizer.update(gradient, self.optimizer.init(gradient))[0]

    rates, settings = [1.0], type("Settings", (Base,), {})()
    optimizer = optax.chain(optax.identity(), optax.sgd(lambda _: rates[0]))
    evaluator = gatherer_of(step, [1], mode, optimizer=optimizer, settings=settings)
    assert evaluator.evaluate() == [-1]
    rates[0] = 2.0
    assert evaluator.evaluate() == [-2]
    Base.scale = 3.0
    assert evaluator.evaluate() == [-6]


def test_setting_an_attribute_is_an_error_once_it_would_change_it(compiled):
    def step(self, iterator):
        next(iterator)
        self.is_dirty = True

    trainer = trainer_of(step, ONES, compiled, is_dirty=True)
    trainer.train(1)
    trainer.is_dirty = False
    with pytest.raises(FailedPreconditionError, match=r"`self\.is_dirty`"):
        trainer.train(1)


def test_changing_a_variables_dict_in_place_takes_effect(mode):
    def step(self, iterator):
        self.weights.value["w"] += next(iterator)

    trainer = trainer_of(step, ONES, mode, weights=ol.Variable({"w": jnp.zeros(2)}))
    trainer.train(3)
    assert trainer.weights.value["w"].tolist() == [3, 3]


def test_changes_that_leave_the_program_as_it_is_compile_nothing(compiled, compilations):
    def step(self, iterator):
        self.seen.update(next(iterator) * self.run.scale)
        self.constant.update(len(self.run.history))

    def begin():
        trainer.seen = ol.metrics.Sum()
        trainer.run.history.append(0)

    run = types.SimpleNamespace(scale=2, history=[])
    trainer = trainer_of(
        step, ONES, compiled, run=run, constant=ol.metrics.Sum(), train_loop_begin=begin
    )
    trainer.train(1)
    compilations.clear()
    for _ in range(7):
        trainer.train(3)
    assert compilations == []
    assert (trainer.seen.result(), trainer.constant.result()) == (6, 1 + 3 * sum(range(2, 9)))


def test_a_rare_shape_keeps_its_program_through_such_changes(compiled, compilations):
    data = ol.Dataset.range(7).batch(2).repeat()
    trainer = trainer_of(lambda self, it: self.seen.update(next(it)), data, compiled)
    trainer.train_loop_begin = lambda: setattr(trainer, "seen", ol.metrics.Sum())
    trainer.train(4)
    compilations.clear()
    for _ in range(8):
        trainer.train(1)
    assert (compilations, trainer.seen.result()) == ([], 6)


def test_a_changed_callback_is_another_program(compiled):
    def step(self, iterator):
        scale = self.scale
        return jax.pure_callback(lambda x: np.int32(scale * x), jnp.int32(0), next(iterator))

    evaluator = gatherer_of(step, [1], compiled)
    for evaluator.scale in 1, 2:
        assert evaluator.evaluate() == [evaluator.scale]


def test_a_changed_element_of_a_large_constant_is_another_program(compiled):
    evaluator = gatherer_of(lambda self, it: jnp.take(self.table, next(it)), [5000], compiled)
    for value in 1, 2:
        evaluator.table = jnp.arange(10_000).at[5000].set(value)
        assert evaluator.evaluate() == [value]


def test_eval_reduce_may_change_the_rest_of_an_object_that_the_step_reads(mode):
    report = types.SimpleNamespace(scale=2, rows=[])
    evaluator = gatherer_of(lambda self, it: next(it) * report.scale, range(3), mode)
    evaluator.eval_reduce = lambda state, outputs: report.rows.append(outputs) or state
    evaluator.evaluate()
    assert report.rows == [0, 2, 4]


def test_eval_reduce_cannot_change_a_constant_that_the_step_returns(compiled):
    evaluator = gatherer_of(lambda self, it: (next(it), self.plain), range(3), compiled, plain=1)
    evaluator.eval_reduce = lambda state, _: setattr(evaluator, "plain", 2) or state
    with pytest.raises(FailedPreconditionError, match=r"eval_reduce changes `self\.plain`"):
        evaluator.evaluate()
