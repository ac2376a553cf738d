"""Trains a small model for a few steps of GRPO on a CPU, with each reward from a fresh sandbox.

    pip install ".[trl]"
    python examples/grpo.py --steps 4

docs/frameworks.md shows it as a queued job.
"""

import argparse
import json
import os
import time
from pathlib import Path

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from rollbox.integrations.trl import CodeReward

# Easy enough that a small model is sometimes right, or there would be nothing to learn from.
TASKS = [
    ("double(x)", "twice x", ["double(3) == 6", "double(-4) == -8"]),
    ("last(items)", "the last item of a list", ["last([1, 2, 3]) == 3", "last(['a']) == 'a'"]),
    ("shout(text)", "the text in upper case", ["shout('hi') == 'HI'", "shout('') == ''"]),
    ("is_odd(n)", "True if n is odd, and False if not", ["is_odd(3)", "not is_odd(10)"]),
    ("smaller(a, b)", "the smaller of a and b", ["smaller(2, 5) == 2", "smaller(7, -1) == -1"]),
    ("cube(x)", "x to the power of 3", ["cube(2) == 8", "cube(-3) == -27"]),
]


class Clock(TrainerCallback):
    def __init__(self, reward):
        self.reward = reward
        self.steps = []

    def on_step_begin(self, *_, **__):
        self.began = time.perf_counter(), self.reward.seconds

    def on_step_end(self, *_, **__):
        seconds, waited = time.perf_counter() - self.began[0], self.reward.seconds - self.began[1]
        self.steps.append({"seconds": seconds, "reward_seconds": waited})

    def on_log(self, *_, logs, **__):
        if "reward" in logs:
            self.steps[-1]["reward"] = logs["reward"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder"
    )
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--out", type=Path, default=os.environ.get("OUT", "grpo-out"))
    args = parser.parse_args()

    problems = [
        {"task_id": call, "test_list": [f"assert {each}" for each in tests]} for call, _, tests in TASKS
    ]
    rows = [
        {
            "task_id": call,
            "prompt": [{"role": "user", "content": f"Write a Python function {call} that returns {what}."}],
        }
        for call, what, _ in TASKS
    ]
    clock = Clock(reward := CodeReward(problems))
    config = GRPOConfig(
        output_dir=str(args.out),
        max_steps=args.steps,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=48,
        learning_rate=1e-5,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    GRPOTrainer(args.model, reward, config, Dataset.from_list(rows), callbacks=[clock]).train()

    (args.out / "steps.json").write_text(json.dumps(clock.steps))
    for number, step in enumerate(clock.steps, 1):
        share = step["reward_seconds"] / step["seconds"]
        print(
            f"step {number}: reward {step['reward']:.2f}, {step['seconds']:.1f} s, {share:.2%} waiting for rewards"
        )


if __name__ == "__main__":
    main()
