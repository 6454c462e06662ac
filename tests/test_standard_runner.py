import itertools
import weakref

import numpy as np
import pytest

import orbit_lite as ol
from orbit_lite.errors import (
    FailedPreconditionError,
    OrbitWarning,
    OutOfDataError,
    StrayStopIterationError,
)
from tests.helpers import Counter


class Gatherer(ol.StandardEvaluator):
    def __init__(self, dataset, step=next, **options):
        super().__init__(dataset, ol.StandardEvaluatorOptions(**options))
        self.step = step

    def eval_begin(self):
        return []

    def eval_step(self, iterator):
        return self.step(iterator)

    def eval_reduce(self, state, outputs):
        return [*state, outputs]

    def eval_end(self, state):
        return state


class Summer(Gatherer):
    def eval_end(self, state):
        return sum(state)


class Both(ol.StandardTrainer, ol.StandardEvaluator):
    def __init__(self, use_while_loop, use_summary_optimization):
        data = ol.Dataset.range(1).repeat().map(lambda _: np.zeros((1, 1), np.float32))
        options = ol.StandardTrainerOptions(
            use_while_loop=use_while_loop, use_summary_optimization=use_summary_optimization
        )
        ol.StandardTrainer.__init__(self, data, options)
        options = ol.StandardEvaluatorOptions(use_while_loop=use_while_loop)
        ol.StandardEvaluator.__init__(self, data, options)
        self.strategy = ol.get_strategy()
        self.counter = ol.utils.create_global_step()

    def train_loop_begin(self):
        self.counter.assign(0)

    def train_step(self, iterator):
        self.strategy.run(lambda _: self.counter.assign_add(1), args=(next(iterator),))

    def train_loop_end(self):
        return self.counter.numpy()

    eval_begin, eval_step, eval_end = train_loop_begin, train_step, train_loop_end


def stop():
    return next(iter(()))


@pytest.mark.parametrize("use_summary_optimization", [False, True])
def test_direct_calls_return_what_the_end_hook_does(use_while_loop, use_summary_optimization):
    both = Both(use_while_loop, use_summary_optimization)
    assert both.train(10) == 10
    assert both.evaluate(10) == 10
    assert both.train(np.array(3)) == both.evaluate(np.array(3)) == 3


def test_outputs_are_reduced(use_while_loop):
    evaluator = Summer(ol.Dataset.range(10), use_while_loop=use_while_loop)
    assert evaluator.evaluate(10) == evaluator.evaluate(-1) == 45


@pytest.mark.parametrize(("recreate", "expected"), [(True, [10, 10]), (False, [10, 35])])
@pytest.mark.parametrize("data", [ol.Dataset.range(10), range(10), lambda: iter(range(10))])
def test_iterator_recreation(use_while_loop, recreate, expected, data):
    evaluator = Summer(
        data, use_while_loop=use_while_loop, recreate_iterator_for_each_eval=recreate
    )
    assert [evaluator.evaluate(5), evaluator.evaluate(5)] == expected


def test_the_train_iterator_is_made_after_the_first_begin_and_kept(use_while_loop):
    def data():
        trainer.log.append("made")
        return range(100)

    trainer = Counter(data, use_while_loop=use_while_loop)
    assert [trainer.train(2), trainer.train(2)] == [{"total": 1}, {"total": 6}]
    assert trainer.log == [("begin", 0), "made", ("end", 2), ("begin", 2), ("end", 4)]


def test_the_setters_drop_the_iterator(use_while_loop):
    trainer = Counter(range(10), use_while_loop=use_while_loop)
    trainer.train(2)
    trainer.train_dataset = data = [100, 200]
    assert trainer.train_dataset is data
    assert trainer.train(-1) == {"total": 301}
    evaluator = Summer(range(10), recreate_iterator_for_each_eval=False)
    evaluator.evaluate(5)
    evaluator.eval_dataset = [7]
    assert evaluator.evaluate(-1) == 7


def test_a_dataset_set_in_a_step_feeds_the_next(use_while_loop):
    def switch(step):
        if step == 2:
            trainer.train_dataset = itertools.repeat(100)

    trainer = Counter(range(10), on_step=switch, use_while_loop=use_while_loop)
    assert trainer.train(4) == {"total": 201}


def test_current_step_counts_finished_steps(use_while_loop):
    seen = []
    trainer = Counter(on_step=seen.append, use_while_loop=use_while_loop)
    trainer.train(2)
    trainer.train(1)
    assert seen == [1, 2, 3]
    with pytest.raises(FailedPreconditionError, match="global_step"):
        ol.current_step()


def test_a_direct_call_that_runs_out_of_data_says_so(use_while_loop):
    trainer = Counter(range(7), use_while_loop=use_while_loop)
    with pytest.raises(OutOfDataError, match="7 of 10"):
        trainer.train(10)
    assert trainer.train(-1) is None
    assert trainer.ends == [7]


def test_nests_of_datasets_give_nests_of_iterators(use_while_loop):
    data = {"a": [1, 2], "b": (ol.Dataset.range(2), ol.Dataset.range(5, 7)), "c": lambda: ["", "y"]}

    def step(iterators):
        return next(iterators["a"]), *map(next, iterators["b"]), next(iterators["c"])

    evaluator = Gatherer(data, step, use_while_loop=use_while_loop)
    assert evaluator.evaluate(-1) == [(1, 0, 5, ""), (2, 1, 6, "y")]


@pytest.mark.parametrize(("a", "b"), [(2, 3), (3, 2), (5, 2)])
def test_evaluating_all_of_unequal_datasets_is_an_error(use_while_loop, a, b):
    def step(iterators):
        return next(iterators["a"]) + next(iterators["b"])

    evaluator = Summer({"a": range(a), "b": range(b)}, step, use_while_loop=use_while_loop)
    with pytest.raises(ValueError, match="still has data"):
        evaluator.evaluate(-1)


@pytest.mark.parametrize(
    "data",
    [ol.Dataset.range(3).repeat(), itertools.count(), lambda: ol.Dataset.range(3).repeat()],
)
def test_evaluating_all_of_endless_data_is_an_error(data):
    with pytest.raises(ValueError, match="never"):
        Summer(data).evaluate(-1)


def test_a_short_evaluation_warns_and_an_empty_one_raises(use_while_loop):
    with pytest.warns(OrbitWarning, match="20 steps.*after 10"):
        assert Summer(range(10), use_while_loop=use_while_loop).evaluate(20) == 45
    with pytest.raises(OutOfDataError, match="no data"):
        Summer([], use_while_loop=use_while_loop).evaluate(-1)


@pytest.mark.parametrize(
    "step", [lambda it: next(it) + next(it), lambda it: sum(next(it) for _ in "ab")]
)
def test_a_step_that_gets_only_some_of_its_batches_is_not_counted(use_while_loop, step):
    with pytest.warns(OrbitWarning, match="already taken a batch"):
        assert Gatherer(range(5), step, use_while_loop=use_while_loop).evaluate(-1) == [1, 5]


def test_a_step_may_use_what_is_left(use_while_loop):
    evaluator = Gatherer(
        range(5), lambda it: [*itertools.islice(it, 2)], use_while_loop=use_while_loop
    )
    assert evaluator.evaluate(-1) == [[0, 1], [2, 3], [4]]


def test_an_earlier_caught_end_does_not_excuse_a_stray_stop():
    def step(iterators):
        return next(iterators["short"], None) if next(iterators["long"]) < 2 else stop()

    with pytest.raises(StrayStopIterationError):
        Gatherer({"short": [0], "long": range(9)}, step).evaluate(5)


@pytest.mark.parametrize("hook", ["train_loop_begin", "train_step", "train_loop_end"])
@pytest.mark.parametrize("batches", [2, 3])
def test_stop_iteration_in_a_trainer_is_an_error(use_while_loop, hook, batches):
    trainer = Counter(range(batches), use_while_loop=use_while_loop)
    setattr(trainer, hook, lambda *_: stop())
    with pytest.raises(StrayStopIterationError) as caught:
        trainer.train(3)
    assert isinstance(caught.value.__cause__, StopIteration)


@pytest.mark.parametrize("hook", ["eval_begin", "eval_step", "eval_reduce", "eval_end"])
def test_stop_iteration_in_an_evaluator_is_an_error(use_while_loop, hook):
    evaluator = Summer(range(3), use_while_loop=use_while_loop)
    setattr(evaluator, hook, lambda *_: stop())
    with pytest.raises(StrayStopIterationError):
        evaluator.evaluate(-1)


@pytest.mark.parametrize("data", [ol.Dataset.range(5).map(lambda i: stop() if i else i), stop])
def test_stop_iteration_in_the_datas_own_code_is_an_error(use_while_loop, data):
    with pytest.raises(StrayStopIterationError):
        Counter(data, use_while_loop=use_while_loop).train(-1)


def test_an_error_in_the_data_never_becomes_its_end():
    def data():
        yield 1
        raise KeyError("bad record")

    trainer = Counter(data)
    for _ in range(2):
        with pytest.raises(KeyError):
            trainer.train(-1)
    assert trainer.total.value == 1


def test_repeating_nothing_is_an_error(use_while_loop):
    with pytest.raises(ol.errors.OrbitError, match="repeat"):
        Counter(ol.Dataset.range(0).repeat(), use_while_loop=use_while_loop).train(1)


@pytest.mark.parametrize("steps", [-1, 2])
def test_a_one_shot_generator_fails_on_its_second_evaluation(steps):
    evaluator = Summer(i for i in range(5))
    evaluator.evaluate(steps)
    with pytest.raises(FailedPreconditionError, match="one-shot"):
        evaluator.evaluate(steps)


def test_no_steps_outputs_stay_alive(use_while_loop):
    references = []

    def step(iterator):
        assert all(reference() is None for reference in references)
        outputs = np.zeros(next(iterator))
        references.append(weakref.ref(outputs))
        return outputs

    trainer = Counter(range(3), use_while_loop=use_while_loop)
    trainer.train_step = step
    trainer.train(3)
    evaluator = Gatherer(range(3), step, use_while_loop=use_while_loop)
    evaluator.eval_reduce = lambda state, _: state
    evaluator.evaluate(3)
    assert len(references) == 6


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="`train_dataset`"):
        Counter(5)
    with pytest.raises(TypeError, match="use_while_loop"):
        Counter(use_while_loop="yes")
    with pytest.raises(TypeError, match="StandardTrainerOptions"):
        ol.StandardTrainer.__init__(Counter(), [], ol.StandardEvaluatorOptions())
    with pytest.raises(TypeError, match="num_steps"):
        Counter().train(2.0)
    with pytest.raises(ValueError, match="num_steps"):
        Counter().train(-2)
    with pytest.raises(FailedPreconditionError, match="__init__"):
        Counter.__new__(Counter).train(1)
