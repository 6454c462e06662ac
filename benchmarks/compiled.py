"""A 64-32-10 MLP with SGD at batch 32: the compiled modes against hand-written JAX."""

import importlib.util
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np

import orbit_lite as ol
from benchmarks._compare import medians, report

STEPS, BATCH, ROWS, BLOCK = 5000, 32, 64_000, 100
rng = np.random.default_rng(0)
X, Y = rng.random((ROWS, 64), np.float32), rng.integers(10, size=ROWS, dtype=np.int32)


def initial_weights():
    shapes = {"w1": (64, 32), "b1": (32,), "w2": (32, 10), "b2": (10,)}
    return {
        name: jnp.asarray(rng.normal(0, 0.1, shape), jnp.float32) for name, shape in shapes.items()
    }


def update(weights, batch):
    def loss_of(w):
        logits = jax.nn.relu(batch[0] @ w["w1"] + w["b1"]) @ w["w2"] + w["b2"]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), batch[1][:, None], 1).mean()

    loss, gradients = jax.value_and_grad(loss_of)(weights)
    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients), loss


def batches():
    while True:
        for rows in rng.permutation(ROWS).reshape(-1, BATCH):
            yield X.take(rows, axis=0), Y.take(rows)


def by_hand(function, inputs, calls):
    """Like the trainer, it reports the mean loss five times."""

    weights = initial_weights()

    def run():
        nonlocal weights
        for _ in range(5):
            losses = []
            for each in itertools.islice(inputs, calls // 5):
                weights, loss = function(weights, each)
                losses.append(loss)
            np.mean([np.asarray(loss) for loss in losses])

    return run


def scan_by_hand():
    source = batches()
    blocks = iter(
        lambda: tuple(map(np.stack, zip(*itertools.islice(source, BLOCK), strict=True))), None
    )
    return by_hand(jax.jit(lambda w, block: jax.lax.scan(update, w, block)), blocks, STEPS // BLOCK)


class Trainer(ol.StandardTrainer):
    def __init__(self, use_while_loop):
        data = ol.Dataset.from_arrays((X, Y)).shuffle(seed=0).batch(BATCH).repeat()
        super().__init__(
            data, ol.StandardTrainerOptions(compiler="jax", use_while_loop=use_while_loop)
        )
        self.weights = ol.Variable(initial_weights())
        self.loss = ol.metrics.Mean()

    def train_loop_begin(self):
        self.loss.reset()

    def train_step(self, iterator):
        weights, loss = update(self.weights.value, next(iterator))
        self.weights.assign(weights)
        self.loss.update(loss)

    def train_loop_end(self):
        return {"loss": self.loss.result()}


def ours(use_while_loop):
    controller = ol.Controller(trainer=Trainer(use_while_loop), steps_per_loop=1000, progress=False)
    return lambda: controller.train(controller.global_step.value + STEPS)


def with_keras():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    model = keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(10)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.1), loss, steps_per_execution=BLOCK)
    source = batches()
    return lambda: model.fit(
        source, steps_per_epoch=1000, epochs=STEPS // 1000, verbose=0, shuffle=False
    )


def compare(title, contestants, target):
    seconds = {name: value / STEPS for name, value in medians(contestants, rounds=15).items()}
    report(
        f"{title}, on {jax.devices()[0].device_kind}", seconds, "by hand", {"orbit_lite": target}
    )


if __name__ == "__main__":
    loops = {"by hand": scan_by_hand(), "orbit_lite": ours(True)}
    if importlib.util.find_spec("keras"):
        loops["keras"] = with_keras()
    compare("A step of a compiled loop", loops, 1.15)
    steps = {"by hand": by_hand(jax.jit(update), batches(), STEPS), "orbit_lite": ours(False)}
    compare("A compiled step", steps, 1.25)
