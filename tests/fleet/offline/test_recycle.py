import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from rollbox.fleet.hosts import MARK_TAG
from rollbox.fleet.renewal import DRAIN, HEALTH
from tests.fleet.front import Refusal
from tests.support.timing import eventually

QUICK = ("--poll", "0.01", "--health-timeout", "1")


@pytest.fixture
def hosts(cloud, front):
    """Makes a group of hosts of these ages in days. Gives its name, and their ids in that order."""

    def make(*days, least=0):
        name = cloud.group(len(days), most=9, least=least)
        ids = list(cloud.members(name))
        for index, (instance, age) in enumerate(zip(ids, days, strict=True)):
            front.roots[instance] = f"vol-{index:017x}", datetime.now(UTC) - timedelta(days=age)
        return name, ids

    return make


@pytest.fixture
def recycle(fleet):
    def run(group, *arguments, code=0):
        report = fleet("recycle", "--group", group, "--launch-state", *QUICK, "--json", *arguments, code=code)
        return {host["instance"]: (host["status"], host["detail"]) for host in report["hosts"]}

    return run


def states(cloud, group):
    return {name: each["LifecycleState"] for name, each in cloud.members(group).items()}


def test_the_oldest_go_first_in_bounded_batches(cloud, front, hosts, fleet):
    group, (young, oldest, old, older) = hosts(0, 9, 2, 5)
    steps, away = [], []

    def script(instance, text):
        now = states(cloud, group)
        away.append(sum(state != "InService" for state in now.values()))
        # The first drain lasts until a second host is out beside it.
        if max(away) < 2:
            return None
        steps.append(
            (instance, text, now[instance], any(task["InstanceId"] == instance for task in front.tasks))
        )
        return 0, ""

    front.script = script
    report = fleet("recycle", "--group", group, "--image", cloud.image, "--batch", 2, *QUICK, "--json")
    assert [(host["instance"], host["status"]) for host in report["hosts"]] == [
        (each, "recycled") for each in (oldest, older, old)
    ]
    assert max(away) == 2
    for host in (oldest, older, old):
        mine = [step[1:] for step in steps if step[0] == host]
        assert mine == [(DRAIN, "Standby", False), (HEALTH, "Standby", True)]
    assert [(task["ImageId"], task["DeleteReplacedRootVolume"]) for task in front.tasks] == [
        (cloud.image, "true")
    ] * 3
    assert states(cloud, group) == dict.fromkeys((young, oldest, old, older), "InService")
    assert cloud.desired(group) == 4
    assert "None is due" in fleet("recycle", "--group", group, "--launch-state")


def test_a_dry_run_only_reads(front, hosts, recycle):
    group, (old, oldest, _) = hosts(2, 9, 1.5)
    planned = recycle(group, "--dry-run", "--count", 2)
    assert list(planned.items()) == [(oldest, ("would recycle", "")), (old, ("would recycle", ""))]
    assert all(action.startswith("Describe") for _, action, _ in front.calls)


def test_the_floor_wins_over_the_batch(cloud, front, hosts, recycle):
    group, ids = hosts(3, 2)
    serving = []
    front.after = lambda *_: serving.append(list(states(cloud, group).values()).count("InService"))
    for flags in (["--dry-run"], []):
        left = recycle(group, "--floor", 2, *flags, code=1)
        assert left == dict.fromkeys(ids, ("left", "only 2 in service, and --floor is 2"))
    assert recycle(group, "--batch", 5) == dict.fromkeys(ids, ("recycled", ""))
    assert min(serving) == 1


def test_a_group_at_its_minimum_is_left_or_recycled_in_service(front, hosts, recycle):
    group, (old, _) = hosts(2, 0, least=2)
    assert "below its minimum size" in recycle(group, code=1)[old][1]
    assert recycle(group, "--no-standby") == {old: ("recycled", "")}
    assert not front.made("EnterStandby")


def test_an_unhealthy_host_stays_out_and_stops_the_rest(cloud, front, hosts, recycle):
    group, (first, second) = hosts(3, 2)
    front.script = lambda _, text: (1, "slot 3: GPU quarantined") if text == HEALTH else (0, "")
    outcomes = recycle(group, "--floor", 0, code=1)
    assert outcomes[first][0] == "failed" and "GPU quarantined" in outcomes[first][1]
    assert outcomes[second] == ("left", f"{first} failed")
    assert states(cloud, group) == {first: "Standby", second: "InService"}
    assert list(front.commands.values())[-1]["text"] == DRAIN

    front.script = lambda *_: (0, "")
    assert recycle(group) == dict.fromkeys((first, second), ("recycled", ""))
    assert [task["InstanceId"] for task in front.tasks] == [first, second]


def test_a_host_that_did_not_drain_keeps_its_volume(front, hosts, recycle):
    group, (old, _) = hosts(2, 0)
    front.script = lambda *_: (1, "still draining, with 1 sandbox left")
    assert "1 sandbox left" in recycle(group, code=1)[old][1]

    def unreachable(action, _):
        if action == "SendCommand":
            raise Refusal("InvalidInstanceId", "")

    front.before = unreachable
    assert "SSM agent" in recycle(group, code=1)[old][1]
    assert not front.tasks


def test_a_failed_replacement_is_tried_again_after_another_drain(front, hosts, recycle):
    group, (old, _) = hosts(2, 0)
    front.task_ends_as = "failed"
    assert "left it with its old volume" in recycle(group, code=1)[old][1]
    front.task_ends_as = "succeeded"
    assert recycle(group) == {old: ("recycled", "")}
    assert [task["state"] for task in front.tasks] == ["failed", "succeeded"]
    assert [command["text"] for command in front.commands.values()] == [DRAIN, DRAIN, HEALTH]


CHANGES = [
    "CreateTags",
    "EnterStandby",
    "SendCommand",
    "CreateReplaceRootVolumeTask",
    "ExitStandby",
    "DeleteTags",
]


@pytest.mark.parametrize("cut", CHANGES[:-1])
def test_it_resumes_after_being_cut_off_at_any_change(cloud, front, hosts, recycle, cut):
    group, ids = hosts(2, 0)

    def refuse(*_):
        raise Refusal("ExpiredToken", "The token has expired")

    def cut_off(action, _):
        if action == cut:
            front.before = refuse
            refuse()

    front.after = cut_off
    assert recycle(group, code=1)[ids[0]][0] == "failed"
    front.before = front.after = lambda *_: None
    assert recycle(group, "--dry-run") == {ids[0]: ("would resume", "")}
    assert recycle(group) == {ids[0]: ("recycled", "")}
    assert len(front.tasks) == 1
    assert (states(cloud, group), cloud.desired(group)) == (dict.fromkeys(ids, "InService"), 2)


def test_lost_replies_replace_nothing_twice(cloud, front, hosts, recycle):
    group, (old, _) = hosts(2, 0)
    unlost = set(CHANGES)

    def lose(action, _):
        if action in unlost:
            unlost.remove(action)
            raise Refusal("InternalError", "", 500)

    front.after = lose
    assert recycle(group) == {old: ("recycled", "")}
    assert (unlost, len(front.tasks), cloud.desired(group)) == (set(), 1, 2)


def test_ctrl_c_in_a_drain_leaves_a_host_to_resume(front, hosts, recycle):
    group, (old, _) = hosts(2, 0)
    front.script = lambda *_: None
    command = [
        sys.executable,
        "-m",
        "rollbox",
        "fleet",
        "recycle",
        "--group",
        group,
        "--launch-state",
        "--poll=0.2",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        eventually(lambda: front.commands, 60)
        process.send_signal(signal.SIGINT)
        assert "again to resume" in process.stderr.read()
    assert process.returncode == 130
    front.script = lambda *_: (0, "")
    assert recycle(group) == {old: ("recycled", "")}


def test_tagged_hosts_are_provisioned_between_the_reboot_and_the_check(cloud, front, fleet, tmp_path):
    tags = [{"ResourceType": "instance", "Tags": [{"Key": "pool", "Value": "ci=1"}]}]
    [host] = cloud.ec2.run_instances(ImageId=cloud.image, MinCount=1, MaxCount=1, TagSpecifications=tags)[
        "Instances"
    ]
    note = tmp_path / "provisioned"
    front.script = lambda _, text: (int(note.exists() != (text == HEALTH)), "")
    provision = f'echo noise; echo "$ROLLBOX_INSTANCE_ID $ROLLBOX_INSTANCE_ADDRESS" > {note}'
    flags = ["--tag", "pool=ci=1", "--older-than", 0, "--floor", 0, "--keep-volume", *QUICK]
    assert fleet("recycle", *flags, "--provision", provision, "--json")["ok"]
    assert note.read_text().split() == [host["InstanceId"], host["PrivateIpAddress"]]
    assert front.tasks[0]["DeleteReplacedRootVolume"] == "false"


def test_bad_input_is_refused_before_any_change(cloud, front, hosts, fleet):
    group, (old, _) = hosts(2, 0)
    for arguments, cause in (
        (["--launch-state"], "--group or --tag"),
        (["--group", group], "give --image, --provision or --launch-state"),
        (["--group", "nowhere", "--launch-state"], "no instance in us-east-1"),
        (["--tag", "pool", "--launch-state"], "KEY=VALUE"),
        (["--group", group, "--image", "ami-0123456789abcdef0"], "does not exist"),
        (["--group", group, "--launch-state", "--batch", 0], "from 1"),
        (["--group", group, "--launch-state", "--drain-timeout", "3d"], "172800"),
    ):
        assert cause in fleet("recycle", *arguments, code=2)
    cloud.ec2.create_tags(Resources=[old], Tags=[{"Key": MARK_TAG, "Value": '{"version": 2}'}])
    assert "newer rollbox" in fleet("recycle", "--group", group, "--launch-state", code=1)
    assert all(action.startswith("Describe") for _, action, _ in front.calls)
