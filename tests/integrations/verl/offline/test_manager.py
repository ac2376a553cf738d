"""verl loads the function from its configuration, and its reward manager scores a batch with it."""

import json

import numpy
import torch
from omegaconf import OmegaConf
from verl import DataProto
from verl.trainer.ppo.reward import get_custom_reward_fn
from verl.workers.reward_manager.naive import NaiveRewardManager

REPLIES = ["```python\nprint(2 * int(input()))\n```", "```python\nprint(3 * int(input()))\n```"]


class ByteTokenizer:
    def decode(self, ids, **_):
        return bytes(ids.tolist()).decode()


def test_a_batch_is_scored():
    function = {
        "path": "pkg://rollbox.integrations.verl",
        "name": "compute_score",
        "reward_kwargs": {"timeout": 30},
    }
    score = get_custom_reward_fn(OmegaConf.create({"reward": {"custom_reward_function": function}}))
    responses = torch.tensor([list(each.encode()) for each in REPLIES])
    truth = {"ground_truth": json.dumps({"inputs": ["2\n"], "outputs": ["4\n"]})}
    batch = DataProto.from_dict(
        {
            "prompts": responses[:, :1],
            "responses": responses,
            "attention_mask": torch.ones(2, 1 + responses.shape[1], dtype=int),
        },
        {"reward_model": numpy.array([truth] * 2), "data_source": numpy.array(["code"] * 2, dtype=object)},
    )
    scored = NaiveRewardManager(ByteTokenizer(), 0, score)(batch, return_dict=True)
    assert scored["reward_tensor"].sum(dim=1).tolist() == [1, 0]
    assert scored["reward_extra_info"]["rollbox_error"] == [0, 0]
