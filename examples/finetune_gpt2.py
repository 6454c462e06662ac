"""Fine-tunes distilgpt2 on a text file, with gradient accumulation and a warm-up.

The last tenth of the text is held out. The model is downloaded from huggingface.co on first use.
"""

import argparse
import json
import math
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

import orbit_lite as ol


def token_losses(model, blocks):
    tokens = torch.from_numpy(blocks).to(model.device)
    logits = model(tokens[:, :-1]).logits
    targets = tokens[:, 1:].flatten()
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets, reduction="none")


class Trainer(ol.StandardTrainer):
    def __init__(self, dataset, model, batches_per_step, warmup_steps):
        super().__init__(dataset)
        self.model = model
        self.batches_per_step = batches_per_step
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min(1, (step + 1) / (warmup_steps + 1))
        )
        self.loss = ol.metrics.Mean()

    def train_loop_begin(self):
        self.model.train()
        self.loss.reset()

    def train_step(self, iterator):
        # One step is one update, so no checkpoint falls between two of its batches.
        self.optimizer.zero_grad()
        for _ in range(self.batches_per_step):
            loss = token_losses(self.model, next(iterator)).mean()
            (loss / self.batches_per_step).backward()
            self.loss.update(loss)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.scheduler.step()

    def train_loop_end(self):
        return {"loss": self.loss.result(), "learning_rate": self.scheduler.get_last_lr()[0]}


class Evaluator(ol.StandardEvaluator):
    def __init__(self, dataset, model):
        super().__init__(dataset)
        self.model = model
        self.loss = ol.metrics.Mean()

    def eval_begin(self):
        self.model.eval()
        self.loss.reset()

    @torch.no_grad()
    def eval_step(self, iterator):
        self.loss.update(token_losses(self.model, next(iterator)))

    def eval_end(self):
        return {"loss": self.loss.result(), "perplexity": math.exp(self.loss.result())}


def read_blocks(path, tokenizer, length):
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}")
    tokens = np.array(tokenizer(text, verbose=False)["input_ids"], np.int64)
    count = len(tokens) // length
    if count < 2:
        sys.exit(f"{path} has {len(tokens)} tokens, and at least {2 * length} are needed.")
    return tokens[: count * length].reshape(count, length)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", required=True, help="a UTF-8 text file")
    parser.add_argument("--workdir", default="runs/finetune_gpt2")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--block-size", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--batches-per-step", type=int, default=4)
    parser.add_argument("--warmup-steps", type=int, default=20)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    blocks = read_blocks(args.text, tokenizer, args.block_size)
    boundary = len(blocks) * 9 // 10
    training = ol.Dataset.from_arrays(blocks[:boundary]).shuffle(seed=args.seed).repeat()
    held_out = ol.Dataset.from_arrays(blocks[boundary:])

    torch.manual_seed(args.seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model).to(args.device)
    trainer = Trainer(
        training.batch(args.batch_size), model, args.batches_per_step, args.warmup_steps
    )
    controller = ol.Controller(
        trainer=trainer,
        evaluator=Evaluator(held_out.batch(args.batch_size), model),
        steps_per_loop=10,
        train_actions=[ol.actions.FailOnNonFinite("loss")],
        checkpoint_manager=ol.CheckpointManager(
            ol.Checkpoint(trainer=trainer), args.workdir, max_to_keep=2, checkpoint_interval=50
        ),
        enable_async_checkpointing=True,
        summary_dir=args.workdir,
    )
    print(json.dumps(controller.train_and_evaluate(args.steps, eval_interval=50)))


if __name__ == "__main__":
    main()
