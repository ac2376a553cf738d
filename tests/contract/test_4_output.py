"""Promise 4: output is bytes, capped while it is read, with its head and tail kept."""

import random
import tracemalloc

import pytest

from tests.support.timing import scaled

NUMBERS = b"".join(b"%d\n" % number for number in range(1, 100_001))


def test_every_byte_comes_back_as_it_was(box):
    data = random.Random(0).randbytes(3 << 20) + b"\r\n\0\xff"
    result = box.exec("tee /dev/stderr", stdin=data)
    assert result.stdout == data
    assert result.stderr == data
    assert not result.truncated


@pytest.mark.parametrize("cap", [1, 2, 1001, 200_000])
def test_the_head_and_the_tail_are_kept(box, cap):
    kept = NUMBERS[: cap - cap // 2] + NUMBERS[len(NUMBERS) - cap // 2 :]
    result = box.exec("seq 100000; echo >&2", max_output=cap)
    assert (result.stdout, result.stderr, result.truncated) == (kept, b"\n", True)
    result = box.spawn("seq 100000 >&2", max_output=cap).wait()
    assert (result.stdout, result.stderr, result.truncated) == (b"", kept, True)


@pytest.mark.every_kernel
def test_output_of_just_the_cap_is_whole(box):
    assert not box.exec("printf 12345", max_output=5).truncated
    assert box.exec("printf 123456", max_output=5).truncated


def test_a_flood_costs_neither_side_its_size(host):
    with host.sandbox(memory="32MiB") as box:
        tracemalloc.start()
        try:
            result = box.exec("head -c 100000000 /dev/zero; printf end", max_output="64KiB")
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert (result.status, result.truncated, len(result.stdout)) == ("exited", True, 64 << 10)
    assert result.stdout.endswith(b"\0end")
    assert peak < 8 << 20


def test_an_endless_flood_times_out(box):
    result = box.exec("yes", timeout=scaled(0.5), max_output=100)
    assert (result.status, result.truncated) == ("timeout", True)


def test_output_before_a_kill_is_kept(box):
    assert box.exec("printf partial; kill -9 $$").stdout == b"partial"


def test_a_stream_that_is_read_loses_nothing(box):
    with box.spawn("for i in 1 2 3 4 5 6 7 8; do seq 100000; done", max_output=10) as process:
        assert b"".join(data for _, data in process) == NUMBERS * 8
        assert not process.wait().truncated
