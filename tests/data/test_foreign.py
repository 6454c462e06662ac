import gc
import random
import threading

import numpy as np
import pytest

import orbit_lite as ol
from orbit_lite.errors import OrbitWarning, StateMismatchError
from tests.helpers import Counter, controller_for


def total_after(folder, make_trainer, *targets):
    for target in targets:
        random.seed(1)
        trainer = make_trainer()
        controller_for(trainer, folder).train(target)
    return trainer.total.value


def resumes_exactly(folder, make_trainer, stop=7, target=23):
    whole = total_after(folder / "whole", make_trainer, target)
    return total_after(folder / "broken", make_trainer, stop, target) == whole


class Shuffled:
    def __init__(self, rng):
        self.rng = rng

    def __iter__(self):
        return iter(self.rng.sample(range(1000), 5))


class Tape:
    """Keeps its position in itself."""

    def __init__(self):
        self.position, self.reads = 0, 0

    def __iter__(self):
        while self.position < 30:
            self.position += 1
            self.reads += 1
            yield self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def draws(step):
    random.random()


def test_a_replay_is_announced_with_its_cost(tmp_path, caplog):
    assert resumes_exactly(tmp_path, lambda: Counter(i * i for i in range(99)))
    assert "skipping 7 elements" in caplog.text


@pytest.mark.parametrize("stop", [4, 5, 6, 12])
@pytest.mark.parametrize("make_rng", [lambda: random, random.Random], ids=["global", "own"])
def test_a_pass_starts_again_from_the_same_generator_state(tmp_path, stop, make_rng):
    def make():
        rng = make_rng()
        rng.seed(5)
        return Counter(ol.Dataset.from_iterable(Shuffled(rng)).repeat(), on_step=draws)

    assert resumes_exactly(tmp_path, make, stop)


def test_a_replay_does_not_move_the_trainers_generator(tmp_path):
    class Sampling(Counter):
        def __init__(self):
            super().__init__(self.batches)
            self.rng = np.random.default_rng(0)

        def batches(self):
            while True:
                yield from self.rng.permutation(100)[:3].tolist()

    assert resumes_exactly(tmp_path, Sampling)


def test_data_that_shares_a_generator_with_the_steps_inside_a_pass_warns(tmp_path):
    def forever():
        while True:
            yield from Shuffled(random)

    with pytest.warns(OrbitWarning, match="both the generator and the training draw from"):
        assert not resumes_exactly(tmp_path, lambda: Counter(forever, on_step=draws))


def test_data_that_does_not_repeat_itself_warns(tmp_path):
    def unseeded():
        return np.random.default_rng().integers(2**40, size=99).tolist()

    with pytest.warns(OrbitWarning, match="first element"):
        total_after(tmp_path, lambda: Counter(unseeded), 3, 6)


def test_data_that_has_shrunk_is_an_error(tmp_path):
    total_after(tmp_path, lambda: Counter(range(9)), 7)
    with pytest.raises(StateMismatchError, match=r"7 elements.*only 4"):
        total_after(tmp_path, lambda: Counter(range(4)), 8)


def test_data_with_a_state_of_its_own_is_asked_and_not_replayed(tmp_path):
    total_after(tmp_path, lambda: Counter(Tape()), 7)
    tape = Tape()
    assert total_after(tmp_path, lambda: Counter(tape), 10) == 55
    assert tape.reads == 3


def test_such_data_is_put_back_to_where_it_was_before_its_first_element():
    iterator = iter(ol.Dataset.from_iterable(Tape()))
    unused = iterator.state_dict()
    assert [next(iterator), next(iterator)] == [1, 2]
    iterator.load_state_dict(unused)
    assert next(iterator) == 1


def test_a_function_that_returns_a_dataset_resumes_by_a_seek(tmp_path):
    read = []

    def data():
        return ol.Dataset.range(99).map(lambda index: read.append(index) or index)

    assert total_after(tmp_path, lambda: Counter(data), 7, 9) == 36
    assert read == list(range(9))


@pytest.mark.parametrize("error", [IndexError, StopIteration])
def test_an_error_in_a_sequence_does_not_end_it(error):
    class Records:
        def __len__(self):
            return 5

        def __getitem__(self, index):
            if index == 3:
                raise error
            return index

    with pytest.raises((IndexError, ol.errors.StrayStopIterationError)):
        Counter(Records()).train(-1)


def test_a_stream_that_the_trainer_holds_is_restored_once(tmp_path):
    class Skipping(Counter):
        def __init__(self):
            self.tape = Tape()
            super().__init__(self.tape)

        def train_loop_begin(self):
            self.tape.position += 1

    assert resumes_exactly(tmp_path, Skipping, stop=5, target=15)


def test_a_dropped_trainer_leaves_no_thread(tmp_path):
    before = set(threading.enumerate())
    total_after(tmp_path, lambda: Counter(ol.Dataset.range(99).map(int).prefetch(2)), 3)
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
    assert set(threading.enumerate()) <= before
