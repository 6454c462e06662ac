"""A 256-128-100 MLP in JAX and Optax, whose steps run as one compiled loop."""

import argparse
import itertools
import json

import fashion_mnist
import jax
import jax.numpy as jnp
import optax

import orbit_lite as ol

WIDTHS = (784, 256, 128, 100, 10)
DECAY_STEPS = 12_000


def initial_weights(key):
    initialize, keys = jax.nn.initializers.he_normal(), jax.random.split(key, len(WIDTHS) - 1)
    return [
        {"kernel": initialize(key, shape), "bias": jnp.zeros(shape[1])}
        for key, shape in zip(keys, itertools.pairwise(WIDTHS), strict=True)
    ]


def logits_of(weights, images):
    x = images.reshape(len(images), -1) / 255
    for layer in weights[:-1]:
        x = jax.nn.relu(x @ layer["kernel"] + layer["bias"])
    return x @ weights[-1]["kernel"] + weights[-1]["bias"]


def loss_of(weights, images, labels):
    logits = logits_of(weights, images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class Trainer(ol.StandardTrainer):
    def __init__(self, dataset, seed):
        super().__init__(dataset, ol.StandardTrainerOptions(compiler="jax", use_while_loop=True))
        self.optimizer = optax.adamw(
            optax.cosine_decay_schedule(2e-3, DECAY_STEPS), weight_decay=0.1
        )
        self.weights = ol.Variable(initial_weights(jax.random.key(seed)))
        self.optimizer_state = ol.Variable(self.optimizer.init(self.weights.value))
        self.loss = ol.metrics.Mean()

    def train_loop_begin(self):
        self.loss.reset()

    def train_step(self, iterator):
        weights = self.weights.value
        loss, gradients = jax.value_and_grad(loss_of)(weights, *next(iterator))
        updates, state = self.optimizer.update(gradients, self.optimizer_state.value, weights)
        self.weights.assign_add(updates)
        self.optimizer_state.assign(state)
        self.loss.update(loss)

    def train_loop_end(self):
        return {"loss": self.loss.result()}


class Evaluator(ol.StandardEvaluator):
    def __init__(self, dataset, weights):
        super().__init__(dataset, ol.StandardEvaluatorOptions(compiler="jax", use_while_loop=True))
        self.weights = weights
        self.accuracy = ol.metrics.Mean()

    def eval_begin(self):
        self.accuracy.reset()

    def eval_step(self, iterator):
        (images, labels), is_real = next(iterator)
        predictions = logits_of(self.weights.value, images).argmax(axis=1)
        self.accuracy.update(predictions == labels, weights=is_real)

    def eval_end(self):
        return {"accuracy": self.accuracy.result()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", default="runs/fashion_mnist_jax")
    parser.add_argument("--steps", type=int, default=DECAY_STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", default=fashion_mnist.DEFAULT_FOLDER)
    args = parser.parse_args()

    training = ol.Dataset.from_arrays(fashion_mnist.load(args.data, "train"))
    test = ol.Dataset.from_arrays(fashion_mnist.load(args.data, "t10k"))
    trainer = Trainer(training.shuffle(seed=args.seed).repeat().batch(128), args.seed)
    controller = ol.Controller(
        trainer=trainer,
        evaluator=Evaluator(test.batch(512, pad=True), trainer.weights),
        steps_per_loop=500,
        checkpoint_manager=ol.CheckpointManager(
            ol.Checkpoint(trainer=trainer), args.workdir, checkpoint_interval=2000
        ),
        summary_dir=args.workdir,
    )
    print(json.dumps(controller.train_and_evaluate(args.steps, eval_interval=2000)))


if __name__ == "__main__":
    main()
