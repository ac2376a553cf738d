"""The sync API under the callers that it gets: threads, notebooks, forks and Ctrl-C."""

import asyncio
import inspect
import pickle
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

import rollbox
from tests.support.workloads import output

PRELUDE = """
import os, signal, sys, threading, time, rollbox
from tests.support.timing import eventually
from tests.support.workloads import *
"""


def program(source):
    command = [sys.executable, "-Wignore::UserWarning", "-c", PRELUDE + textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_threads_share_a_host(host):
    def rollout(number):
        with host.sandbox() as box:
            box.write("n", str(number))
            return int(output(box, "cat n"))

    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(rollout, range(64))) == list(range(64))


def test_a_host_outlives_the_thread_that_connected_it():
    with ThreadPoolExecutor(1) as threads:
        host = threads.submit(rollbox.connect).result()
        box = threads.submit(host.sandbox).result()
    with host:
        assert output(box, "echo alive") == "alive"


async def test_the_sync_api_works_inside_a_running_loop():
    with rollbox.connect() as host, host.sandbox() as box:
        assert output(box, "echo notebook") == "notebook"


def test_the_async_api_works_on_one_loop_after_another():
    async def main():
        async with rollbox.aio.connect() as host, host.sandbox() as box:
            return (await box.exec("echo loop")).stdout

    assert asyncio.run(main()) == asyncio.run(main()) == b"loop\n"


@pytest.mark.parametrize("name", ["Host", "Sandbox", "Process", "Connection"])
def test_the_two_apis_have_the_same_names(name):
    def public(kind):
        return {each for each in dir(kind) if not each.startswith("_")} - {"aio", "images"}

    assert public(getattr(rollbox, name)) == public(getattr(rollbox.aio, name))


def test_the_async_module_can_stand_in_for_the_other():
    assert set(rollbox.__all__) - set(rollbox.aio.__all__) == {"__version__", "aio"}
    assert rollbox.aio.RollboxError is rollbox.RollboxError


def test_help_shows_a_sync_methods_arguments():
    assert "timeout" in inspect.signature(rollbox.Sandbox.exec).parameters


def test_results_and_errors_cross_processes(box):
    with pytest.raises(rollbox.FileMissing) as refusal:
        box.read("missing")
    copy = pickle.loads(pickle.dumps(refusal.value))
    assert (type(copy), copy.filename) == (rollbox.FileMissing, "/workspace/missing")
    assert pickle.loads(pickle.dumps(result := box.exec("echo"))) == result


def test_importing_rollbox_loads_nothing_heavy():
    source = "import sys, rollbox; print(*{'asyncio', 'msgspec', 'uvloop'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", source]) == b"\n"


def test_a_forked_child_leaves_its_parents_sandboxes_alone_and_can_have_its_own():
    assert program("""
        with rollbox.connect() as host, host.sandbox() as box:
            if not os.fork():
                try:
                    box.exec("true")
                except rollbox.InvalidInput:
                    print("refused")
                with rollbox.connect() as own:
                    print(output(own.sandbox(), "echo own"))
                sys.exit()
            assert os.wait()[1] == 0
            print(output(box, "echo parent"), output(host.sandbox(), "echo more"))
    """) == ["refused", "own", "parent", "more"]


def test_a_forked_child_that_unwinds_an_async_host_leaves_it_alone():
    assert program("""
        import asyncio
        async def main():
            async with rollbox.aio.connect() as host, host.sandbox() as box:
                if not os.fork():
                    try:
                        await box.close()
                        await host.close()
                    finally:
                        os._exit(0)
                os.wait()
                print((await box.exec("echo parent")).stdout.decode())
        asyncio.run(main())
    """) == ["parent"]


def test_closing_does_not_wait_for_a_forked_child():
    assert program("""
        reading, writing = os.pipe()
        with rollbox.connect() as host, host.sandbox():
            if not os.fork():
                os.close(writing)
                os.read(reading, 1)
                os._exit(0)
        print("closed")
    """) == ["closed"]


def test_forking_while_other_threads_start_sandboxes_holds_none_up():
    assert program("""
        from concurrent.futures import ThreadPoolExecutor
        reading, writing = os.pipe()
        def rollouts():
            with rollbox.connect(settings={"pool": 0}) as host:
                for options in ({}, {"preload": []}, {"disk": "8MiB"}) * 2:
                    host.sandbox(**options).close()
        rollbox.connect().sandbox()
        with ThreadPoolExecutor() as threads:
            work = threads.submit(rollouts)
            for _ in range(150):
                if work.done():
                    break
                if not os.fork():
                    os.close(writing)
                    os.read(reading, 1)
                    os._exit(0)
                time.sleep(0.001)
            try:
                work.result(30)
            finally:
                os.close(writing)
        print("done")
    """) == ["done"]


def test_ctrl_c_ends_the_command_and_leaves_the_sandbox():
    assert program("""
        def interrupt():
            wait_for(box, "started")
            os.kill(os.getpid(), signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with rollbox.connect() as host, host.sandbox() as box:
            threading.Thread(target=interrupt).start()
            try:
                box.exec(f"setsid {FOREVER} & touch started; wait")
            except KeyboardInterrupt:
                eventually(lambda: running(box, "sleep") == 0)
                print(output(box, "echo alive"))
    """) == ["alive"]


def test_an_odd_caller_changes_nothing_inside():
    assert program(f"""
        import resource
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, {{{signal.SIGUSR1:d}, {signal.SIGHUP:d}}})
        os.umask(0o777)
        os.close(0)
        os.set_inheritable(os.dup2(1, 77), True)
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        with rollbox.connect() as host:
            boxes = [host.sandbox() for _ in range(150)]
            print(output(boxes[-1], "umask; ls /proc/$$/fd"), output(host.sandbox(disk="8MiB"), "echo disk"))
    """) == ["0022", "0", "1", "2", "disk"]


def test_running_out_of_descriptors_is_an_error_of_rollboxs_own_and_passes():
    assert program("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with rollbox.connect(settings={"pool": 0}) as host:
            boxes = []
            try:
                while len(boxes) < 100:
                    boxes.append(host.sandbox())
            except rollbox.Busy as error:
                print("ulimit" in str(error))
            time.sleep(0.6)
            for box in boxes:
                box.close()
            print(output(host.sandbox(), "echo again"))
    """) == ["True", "again"]


def test_a_host_works_after_the_main_thread_has_ended():
    source = """
    import atexit

    def use(when):
        with host.sandbox(disk="16MiB") as box:
            box.write("a", when)
            with box.fork()[0] as fork:
                print(output(fork, "cat a"), flush=True)

    host = rollbox.connect()
    use("first")
    atexit.register(use, "atexit")
    threading.Thread(target=lambda: (threading.main_thread().join(), use("thread"))).start()
    """
    assert program(source) == ["first", "thread", "atexit"]
