"""Sends groups of rollouts to a served host, as a GRPO trainer would, with dice in place of a model.

rollbox serve &
python examples/served_groups.py http://127.0.0.1:7655 --groups 4 --size 8 --density 16
"""

import argparse
import asyncio
import random
import statistics
import sys
import time

import rollbox

TEST = "from answer import add; assert add(2, 3) == 5"
ANSWERS = ["a + b", "a - b", "sum((a, b))", "a * b"]
RETRY_PAUSES = (0.5, 2)


async def policy(dice: random.Random) -> str:
    await asyncio.sleep(dice.expovariate(20))  # A model would be writing.
    return f"def add(a, b): return {dice.choice(ANSWERS)}"


async def score(host: rollbox.aio.Host, answer: str) -> float:
    async with host.sandbox(memory="256MiB") as box:
        await box.write("answer.py", answer)
        result = await box.exec(["python3", "-c", TEST], timeout=10, own_cpu=True)
    return float(result.status == "exited" and result.exit_code == 0)


async def rollout(host: rollbox.aio.Host, slots: asyncio.Semaphore, dice: random.Random) -> float:
    """A fault of the host is tried again, and never becomes a reward."""
    answer = await policy(dice)
    async with slots:
        for pause in RETRY_PAUSES:
            try:
                return await score(host, answer)
            except (rollbox.Busy, rollbox.Fault):
                await asyncio.sleep(pause)
        return await score(host, answer)


async def group(host: rollbox.aio.Host, slots: asyncio.Semaphore, number: int, size: int) -> None:
    began = time.monotonic()
    dice = [random.Random(f"{number} {member}") for member in range(size)]
    rewards = await asyncio.gather(*(rollout(host, slots, each) for each in dice))
    mean, spread = statistics.fmean(rewards), statistics.pstdev(rewards)
    advantages = " ".join(f"{(reward - mean) / (spread or 1):+.2f}" for reward in rewards)
    print(
        f"group {number}: {time.monotonic() - began:.2f} s, mean reward {mean:.2f}, advantages {advantages}"
    )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url", help="of the served host; its token is read from ROLLBOX_TOKEN")
    parser.add_argument("--groups", type=int, default=4)
    parser.add_argument("--size", type=int, default=8, help="rollouts in a group")
    parser.add_argument("--density", type=int, default=16, help="as `rollbox lab report` recommends")
    args = parser.parse_args()
    if min(args.groups, args.size, args.density) < 1:
        parser.error("--groups, --size and --density must be 1 or more")
    slots = asyncio.Semaphore(args.density)
    async with rollbox.aio.connect(args.url) as host:
        await asyncio.gather(*(group(host, slots, number, args.size) for number in range(args.groups)))


try:
    asyncio.run(main())
except rollbox.RollboxError as error:
    sys.exit(f"rollbox: {error}")
