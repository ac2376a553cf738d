"""Settings that name something missing, and folders that go away."""

import shutil

import pytest

import rollbox


async def test_an_engine_outlives_its_runtime_folder(connect, tmp_path):
    host = await connect(runtime_dir=tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    async with host.sandbox(memory="32MiB", reserve=True) as box:
        assert (await box.exec("echo here")).stdout == b"here\n"


async def test_a_disk_dir_that_cannot_be_written_is_named_with_its_fix(connect, tmp_path):
    (tmp_path / "file").touch()
    host = await connect(disk_dir=tmp_path / "file")
    with pytest.raises(rollbox.Unsupported, match=r"file: Not a directory\. Fix: set disk_dir"):
        await host.sandbox(disk="16MiB")


async def test_an_unknown_back_end_is_taken_for_a_runtime_that_is_missing(connect):
    with pytest.raises(rollbox.Unsupported, match="no OCI runtime of that name"):
        await (await connect(isolation="nope")).sandbox()
