"""Runners whose step is a function of the runner and the iterator."""

import orbit_lite as ol


def trainer_of(step, data, options, /, **attributes):
    class Trainer(ol.StandardTrainer):
        train_step = step

    trainer = Trainer(data, ol.StandardTrainerOptions(**options))
    vars(trainer).update(attributes)
    return trainer


def gatherer_of(step, data, options, /, **attributes):
    class Gatherer(ol.StandardEvaluator):
        eval_step = step

        def eval_begin(self):
            return []

        def eval_reduce(self, state, outputs):
            return [*state, outputs]

        def eval_end(self, state):
            return state

    evaluator = Gatherer(data, ol.StandardEvaluatorOptions(**options))
    vars(evaluator).update(attributes)
    return evaluator


def add_batch(self, iterator):
    self.total.assign_add(next(iterator))
