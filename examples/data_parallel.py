"""Softmax regression on scikit-learn's digits. The same trainer runs under every strategy:

python data_parallel.py --strategy local --replicas 4
mpiexec -n 2 python data_parallel.py --strategy mpi
torchrun --nproc-per-node 2 data_parallel.py --strategy torch
"""

import argparse
import json

import numpy as np
from sklearn.datasets import load_digits

import orbit_lite as ol


def log_probabilities(weights, images):
    logits = images @ weights
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


class Trainer(ol.StandardTrainer):
    def __init__(self, dataset):
        self.strategy = ol.get_strategy()
        super().__init__(self.strategy.distribute_dataset(dataset))
        self.weights = ol.Variable(np.zeros((64, 10)))

    def replica_step(self, images, labels):
        errors = np.exp(log_probabilities(self.weights.value, images)) - np.eye(10)[labels]
        return images.T @ errors, len(labels)

    def train_step(self, iterator):
        # Sums and counts, not means: the replicas may have different numbers of rows.
        parts = self.strategy.run(self.replica_step, args=next(iterator))
        gradient, rows = self.strategy.reduce("sum", parts)
        self.weights.assign_sub(0.5 * gradient / rows)


class Evaluator(ol.StandardEvaluator):
    def __init__(self, dataset, weights):
        self.strategy = ol.get_strategy()
        super().__init__(self.strategy.distribute_dataset(dataset))
        self.weights = weights
        self.loss = ol.metrics.Mean()
        self.accuracy = ol.metrics.Mean()

    def eval_begin(self):
        self.loss.reset()
        self.accuracy.reset()

    def replica_step(self, images, labels):
        scores = log_probabilities(self.weights.value, images)
        self.loss.update(-scores[np.arange(len(labels)), labels])
        self.accuracy.update(scores.argmax(axis=1) == labels)

    def eval_step(self, iterator):
        self.strategy.run(self.replica_step, args=next(iterator))

    def eval_end(self):
        return {"loss": self.loss.result(), "accuracy": self.accuracy.result()}


def main():
    strategies = {
        "single": ol.get_strategy,
        "local": lambda: ol.distribute.LocalStrategy(args.replicas),
        "mpi": ol.distribute.MpiStrategy,
        "torch": ol.distribute.TorchStrategy,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--strategy", choices=strategies, default="single")
    parser.add_argument("--replicas", type=int, default=2, help="for --strategy local")
    parser.add_argument("--workdir", default="runs/data_parallel")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    training, held_out = ol.Dataset.from_arrays((images / 16, labels)).split(0.8, seed=0)
    with strategies[args.strategy]().scope() as strategy:
        trainer = Trainer(training.shuffle(seed=args.seed).repeat().batch(64))
        controller = ol.Controller(
            trainer=trainer,
            evaluator=Evaluator(held_out.batch(64), trainer.weights),
            steps_per_loop=100,
            checkpoint_manager=ol.CheckpointManager(
                ol.Checkpoint(trainer=trainer), args.workdir, checkpoint_interval=500
            ),
            summary_dir=args.workdir,
        )
    result = controller.train_and_evaluate(args.steps, eval_interval=500)
    if strategy.is_chief:
        print(json.dumps(result))


if __name__ == "__main__":
    main()
