import pytest

import rollbox


async def test_the_queue_can_be_awaited(tmp_path):
    queue = rollbox.aio.JobQueue(tmp_path)
    [job] = await queue.submit("true")
    with pytest.raises(rollbox.Busy):
        await queue.wait(job, timeout=0.05)
    await queue.cancel(job)
    assert (await queue.wait(job)).state == "cancelled"
    assert {name for name in dir(queue) if name[0] != "_"} == {
        name for name in dir(rollbox.JobQueue(tmp_path)) if name[0] != "_"
    }
