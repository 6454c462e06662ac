import itertools
import multiprocessing
import signal
import threading
import time

import pytest

import orbit_lite as ol
from tests.helpers import Counter, Scripted, controller_for, outcome, regression_run, saved_steps

PLAN = {"train_steps": 14, "eval_steps": 3, "eval_interval": 6}
SAVING = {"manager": {"checkpoint_interval": 4}}


def signal_at(*steps, number=signal.SIGTERM):
    return lambda step: step in steps and signal.raise_signal(number)


def signal_on_call(n):
    calls = itertools.count(1)
    return lambda: next(calls) == n and signal.raise_signal(signal.SIGTERM)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    regression_run(folder, **SAVING).train_and_evaluate(**PLAN)
    return outcome(folder)


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


@pytest.mark.parametrize("step", range(1, 15))
def test_a_signal_at_any_step_pauses_there_and_changes_nothing(tmp_path, unbroken, step):
    with pytest.raises(SystemExit, match="143"):
        regression_run(tmp_path, signal_at(step), **SAVING).train_and_evaluate(**PLAN)
    assert saved_steps(tmp_path)[-1] == step
    regression_run(tmp_path, **SAVING).train_and_evaluate(**PLAN)
    assert outcome(tmp_path) == unbroken


@pytest.mark.parametrize("batch", range(1, 10))
def test_a_paused_evaluation_is_done_again_whole(tmp_path, unbroken, batch):
    with pytest.raises(SystemExit):
        regression_run(tmp_path, None, signal_on_call(batch), **SAVING).train_and_evaluate(**PLAN)
    assert len(ol.summary.read(tmp_path).get("eval/loss", [])) == batch // 3
    regression_run(tmp_path, **SAVING).train_and_evaluate(**PLAN)
    assert outcome(tmp_path) == unbroken


def test_a_notebook_user_can_interrupt_after_every_step_and_call_again(tmp_path, unbroken):
    on_step = signal_at(*range(14), number=signal.SIGINT)
    controller = regression_run(tmp_path, on_step, **SAVING)
    for step in range(1, 14):
        with pytest.raises(KeyboardInterrupt):
            controller.train_and_evaluate(**PLAN)
        assert controller.global_step.value == step
    controller.train_and_evaluate(**PLAN)
    assert outcome(tmp_path) == unbroken


def test_a_pause_is_no_loops_end_and_the_loop_begins_again_at_its_first_step(tmp_path):
    first, second = Counter(on_step=signal_at(7)), Counter()
    with pytest.raises(SystemExit):
        controller_for(first, tmp_path).train(10)
    controller_for(second, tmp_path).train(10)
    assert first.log == [("begin", 0), ("end", 5), ("begin", 5)]
    assert second.log == [("begin", 5), ("end", 10)]


def test_a_paused_loop_gets_its_end_if_the_data_has_no_more(tmp_path):
    with pytest.raises(SystemExit):
        controller_for(Counter(range(7), on_step=signal_at(7)), tmp_path).train(-1)
    trainer = Counter(range(7))
    controller_for(trainer, tmp_path).train(-1)
    assert trainer.ends == [7]


def test_a_dataset_that_each_begin_hook_sets_resumes_inside_its_loop(tmp_path):
    class Epochs(Counter):
        def train_loop_begin(self):
            self.train_dataset = self.train_dataset

    with pytest.raises(SystemExit):
        controller_for(Epochs(on_step=signal_at(7)), tmp_path).train(10)
    trainer = Epochs()
    controller_for(trainer, tmp_path).train(10)
    assert trainer.total.value == 20


def test_in_while_loop_mode_the_pause_waits_for_the_loops_end(tmp_path):
    trainer = Counter(on_step=signal_at(7), use_while_loop=True)
    with pytest.raises(SystemExit):
        controller_for(trainer, tmp_path).train(20)
    assert (saved_steps(tmp_path), trainer.ends) == ([10], [5, 10])


def test_every_evaluator_is_saved_as_it_was_before_the_paused_round(tmp_path):
    class Counting(ol.StandardEvaluator):
        def __init__(self, on_step):
            super().__init__(range(3))
            self.rounds, self.on_step = ol.Variable(0), on_step

        def eval_step(self, iterator):
            self.on_step(next(iterator))

        def eval_end(self):
            ended.append(self)
            self.rounds.assign_add(1)
            return {"rounds": self.rounds.value}

    def run(on_step):
        evaluators = {"a": Counting(int), "b": Counting(on_step)}
        return controller_for(Counter(), tmp_path, evaluators).train_and_evaluate(5)

    ended = []
    with pytest.raises(SystemExit):
        run(signal_at(0))
    assert len(ended) == 2
    assert [output["rounds"] for output in run(int).values()] == [1, 1]


def test_a_second_interrupt_does_not_wait(tmp_path, caplog):
    def interrupt_twice(step):
        if step == 3 and not interrupts:
            for _ in range(2):
                interrupts.append(step)
                signal.raise_signal(signal.SIGINT)

    interrupts, trainer = [], Counter(on_step=interrupt_twice)
    controller = controller_for(trainer, tmp_path)
    with pytest.raises(KeyboardInterrupt):
        controller.train(10)
    assert (len(interrupts), trainer.updates.value, saved_steps(tmp_path)) == (2, 2, [])
    controller.train(10)
    assert trainer.updates.value == 10
    assert "restore_checkpoint()" in caplog.text


def test_only_the_chosen_signals_are_taken_and_their_handlers_are_put_back(tmp_path):
    def mine(*_):
        pass

    def on_step(step):
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        signal.raise_signal(signal.SIGUSR1)

    controller = controller_for(Counter(on_step=on_step), tmp_path, stop_signals=[signal.SIGUSR1])
    earlier = signal.signal(signal.SIGUSR1, mine)
    try:
        with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
            controller.train(5)
        assert signal.getsignal(signal.SIGUSR1) is mine
    finally:
        signal.signal(signal.SIGUSR1, earlier)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_in_a_step_can_still_be_terminated(tmp_path):
    def on_step(step):
        context = multiprocessing.get_context("fork")
        child = context.Process(target=signal.raise_signal, args=[signal.SIGTERM])
        child.start()
        child.join()
        codes.append(child.exitcode)

    codes = []
    controller_for(Counter(on_step=on_step), tmp_path).train(1)
    assert codes == [-signal.SIGTERM]


def test_training_in_a_thread(tmp_path):
    thread = threading.Thread(target=controller_for(Counter(), tmp_path).train, args=[7])
    thread.start()
    thread.join()
    assert saved_steps(tmp_path) == [7]


def test_the_time_limit_pauses_and_returns(tmp_path, unbroken, clock):
    def tick(step):
        clock[0] += 1

    stops = []
    while not stops or stops[-1][1] == "time_limit":
        controller = regression_run(tmp_path, tick, time_limit=4, **SAVING)
        clock[0] += 1  # The limit counts from the constructor.
        controller.train_and_evaluate(**PLAN)
        stops.append((saved_steps(tmp_path)[-1], controller.status))
    assert stops == [*((step, "time_limit") for step in (3, 6, 9, 12)), (14, "finished")]
    assert outcome(tmp_path) == unbroken


def test_a_spent_time_limit_starts_nothing(tmp_path):
    trainer, evaluator = Counter(), Scripted()
    controller = controller_for(trainer, tmp_path, evaluator, time_limit=0)
    assert controller.train_and_evaluate(5) == controller.evaluate() == {}
    assert (controller.status, trainer.log, evaluator.steps) == ("time_limit", [], [])


def test_a_timed_save_waits_for_a_loops_end(tmp_path, clock):
    def tick(step):
        clock[0] += 1

    trainer = Counter(on_step=tick)
    controller_for(trainer, tmp_path, manager={"checkpoint_seconds": 7}).train(27)
    assert (saved_steps(tmp_path), trainer.ends) == ([10, 20, 27], [5, 10, 15, 20, 25, 27])


def test_a_pauses_checkpoint_takes_the_place_of_no_other(tmp_path):
    manager = {"checkpoint_interval": 10, "max_to_keep": 2}
    for step in 23, 26:
        with pytest.raises(SystemExit):
            controller_for(Counter(on_step=signal_at(step)), tmp_path, None, manager).train(30)
        assert saved_steps(tmp_path) == [10, 20, step]
    controller_for(Counter(), tmp_path, None, manager).train(30)
    assert saved_steps(tmp_path) == [20, 30]
