"""Evolves a linear policy for a Gymnasium task, by random search as in Mania et al. (2018).

The default task is CartPole-v1. `--env Swimmer-v5` needs `pip install "gymnasium[mujoco]"`.
A step is a generation of 16 episodes. Stop the run at any moment and start it again: it goes on to
the same result.
"""

import argparse
import json

import gymnasium as gym
import numpy as np

import orbit_lite as ol

# The learner's seeds are below 2**31, so training never sees these episodes.
FRESH_SEEDS = range(2**31, 2**31 + 20)


class Episodes:
    """Plays one episode for each call, and counts the environment's steps."""

    scratch_attributes = ("env",)  # Each episode resets it from a seed.

    def __init__(self, name):
        self.env = gym.make(name)
        self.steps = ol.Variable(0)

    def __call__(self, weights, seed):
        env, actions = self.env, self.env.action_space
        is_discrete = isinstance(actions, gym.spaces.Discrete)
        observation, _ = env.reset(seed=seed)
        total, steps, is_over = 0.0, 0, False
        while not is_over:
            output = weights @ gym.spaces.flatten(env.observation_space, observation)
            action = int(output.argmax()) if is_discrete else output.clip(actions.low, actions.high)
            observation, reward, terminated, truncated, _ = env.step(action)
            total, steps, is_over = total + reward, steps + 1, terminated or truncated
        self.steps.assign_add(steps)
        return total


class Evaluator(ol.StandardEvaluator):
    def __init__(self, name, learner, training):
        super().__init__(FRESH_SEEDS)
        self.episodes = Episodes(name)
        self.learner = learner
        self.training = training
        self.reward = ol.metrics.Mean()

    def eval_begin(self):
        self.reward.reset()
        self.episodes.steps.assign(0)

    def eval_step(self, iterator):
        self.reward.update(self.episodes(self.learner.get_model_weights(), next(iterator)))

    def eval_end(self):
        return {
            "reward": self.reward.result(),
            "env_steps": self.training.steps.value,
            "eval_env_steps": self.episodes.steps.value,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--workdir", help="by default runs/es-ENV")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    workdir = args.workdir or f"runs/es-{args.env}"

    episodes = Episodes(args.env)
    spaces = episodes.env.action_space, episodes.env.observation_space
    config = ol.es.BlackboxLearnerConfig(
        num_perturbations=8, sigma=0.3, learning_rate=0.09, seed=args.seed, pass_seed=True
    )
    learner = ol.es.BlackboxLearner(episodes, np.zeros([*map(gym.spaces.flatdim, spaces)]), config)
    controller = ol.Controller(
        trainer=learner,
        evaluator=Evaluator(args.env, learner, episodes),
        steps_per_loop=5,
        checkpoint_manager=ol.CheckpointManager(
            ol.Checkpoint(trainer=learner), workdir, checkpoint_interval=5
        ),
        summary_dir=workdir,
    )
    print(json.dumps(controller.train_and_evaluate(args.steps)))


if __name__ == "__main__":
    main()
