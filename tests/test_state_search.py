import collections
import logging
import random
import types

import attrs
import numpy as np
import pytest

import orbit_lite as ol
from tests.helpers import Counter, controller_for


@attrs.define
class Slotted:
    inner: object


class Tally:
    def __init__(self):
        self.counts = {}

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state["counts"]


def paths(tmp_path, **objects):
    return set(ol.checkpoint.load(ol.Checkpoint(**objects).save(tmp_path / "c")))


def test_state_is_found_through_containers_and_plain_objects(tmp_path):
    point = collections.namedtuple("Point", "x")
    holder = types.SimpleNamespace(
        nested={"a": [ol.Variable(0), (point(ol.Variable(1)),)], 3: Slotted(ol.Variable(2))},
        queue=collections.deque([ol.Variable(3)]),
        long=[0] * 100 + [ol.Variable(4)],
        plain=np.zeros(3),
    )
    assert paths(tmp_path, h=holder) == {
        "h/nested/a/0",
        "h/nested/a/1/0/x",
        "h/nested/#3/inner",
        "h/queue/0",
        "h/long/100",
    }


def test_some_things_are_not_entered(tmp_path):
    def function():
        pass

    class Holder:
        scratch_attributes = ("cache",)

    class Child(Holder):
        scratch_attributes = "other"

    module, logger = types.ModuleType("m"), logging.Logger("l")
    function.state = module.state = logger.state = hidden = ol.Variable(0)
    holder = Child()
    holder.kept, holder.cache, holder.other = ol.Variable(1), hidden, hidden
    holder.rest = [function, module, logger, ol.Checkpoint(a=hidden), ol.get_strategy()]
    holder.data = ol.Dataset.from_iterable([hidden])
    assert paths(tmp_path, h=holder) == {"h/kept"}


def test_cycles_and_dense_graphs_are_walked_once(tmp_path):
    def build(value):
        agents = [types.SimpleNamespace(value=ol.Variable(value + i)) for i in range(30)]
        for agent in agents:
            agent.peers = agents
        return agents

    ol.Checkpoint(agents=build(100)).save(tmp_path / "c")
    agents = build(0)
    ol.Checkpoint(agents=agents).restore(tmp_path / "c")
    assert [agent.value.value for agent in agents] == list(range(100, 130))


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (random.Random, lambda g: g.gauss(0, 1)),
        (np.random.RandomState, lambda g: g.normal()),
        (np.random.default_rng, lambda g: g.integers(9**9, dtype=np.uint32)),
        (np.random.default_rng, lambda g: g.spawn(1)[0].random()),
        (lambda: np.random.Generator(np.random.MT19937()), lambda g: g.random()),
        (np.random.Philox, lambda g: g.random_raw()),
    ],
)
def test_generators_go_on_with_the_same_draws(tmp_path, make, draw):
    first, second = make(), make()
    draw(first)
    ol.Checkpoint(g=first).save(tmp_path / "c")
    ol.Checkpoint(g=second).restore(tmp_path / "c")
    assert [draw(second) for _ in range(3)] == [draw(first) for _ in range(3)]


@pytest.mark.parametrize("container", [lambda v: {v}, lambda v: {(1, 2): v}, lambda v: {True: v}])
def test_state_without_a_name_matters_only_to_a_checkpoint(tmp_path, container):
    trainer = Counter()
    trainer.odd = container(ol.Variable(0))
    ol.Controller(trainer=trainer, steps_per_loop=1, progress=False).train(1)
    with pytest.raises(TypeError, match=r"trainer/odd.*Use a"):
        ol.Checkpoint(trainer=trainer).save(tmp_path / "c")


def test_a_protocol_objects_contents_may_grow(tmp_path):
    def run(steps):
        trainer = Counter(on_step=lambda step: trainer.tally.counts.update({step: np.ones(step)}))
        trainer.tally = Tally()
        controller_for(trainer, tmp_path).train(steps)
        return trainer.tally.counts

    run(2)
    assert {key: value.sum() for key, value in run(3).items()} == {1: 1, 2: 2, 3: 3}


def test_a_trainer_speaks_the_protocol():
    first, second = Counter(), Counter()
    first.train(3)
    second.load_state_dict(first.state_dict())
    assert second.train(1) == {"total": 6}
    assert second.ends == [4]


@pytest.mark.parametrize("calls_super", [False, True])
def test_a_trainers_own_state_dict_adds_to_what_is_found(tmp_path, calls_super):
    class Own(Counter):
        seen = 0

        def train_step(self, iterator):
            super().train_step(iterator)
            self.seen += 1

        def state_dict(self):
            return {**(super().state_dict() if calls_super else {}), "seen": self.seen}

        def load_state_dict(self, state):
            if calls_super:
                super().load_state_dict(state)
            self.seen = state["seen"]

    controller_for(Own(), tmp_path).train(12)
    trainer = Own()
    controller_for(trainer, tmp_path).train(20)
    assert (trainer.seen, trainer.total.value) == (20, 190)
