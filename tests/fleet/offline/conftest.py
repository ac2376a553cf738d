import functools
import json
import uuid

import pytest

from rollbox.aws.clients import client
from rollbox.cli import main
from tests.fleet.front import Front
from tests.support import moto


class Cloud:
    """The test's own view, which goes around the front."""

    def __init__(self, url):
        self.ec2, self.groups, self.s3 = (client(name, endpoint=url) for name in ("ec2", "autoscaling", "s3"))

    @functools.cached_property
    def image(self):
        disk = {"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": 8}}
        made = self.ec2.register_image(Name="runner", RootDeviceName="/dev/sda1", BlockDeviceMappings=[disk])
        return made["ImageId"]

    @functools.cached_property
    def template(self):
        data = {"ImageId": self.image, "InstanceType": "g6e.2xlarge"}
        self.ec2.create_launch_template(LaunchTemplateName="worker", LaunchTemplateData=data)
        return {"LaunchTemplateName": "worker", "Version": "1"}

    def group(self, desired, most=4, least=0):
        self.groups.create_auto_scaling_group(
            AutoScalingGroupName=(name := f"group-{uuid.uuid4().hex[:8]}"),
            LaunchTemplate=self.template,
            MinSize=least,
            DesiredCapacity=desired,
            MaxSize=most,
            AvailabilityZones=["us-east-1a"],
        )
        return name

    def describe(self, name):
        return self.groups.describe_auto_scaling_groups(AutoScalingGroupNames=[name])["AutoScalingGroups"][0]

    def desired(self, name):
        return self.describe(name)["DesiredCapacity"]

    def members(self, name):
        return {each["InstanceId"]: each for each in self.describe(name)["Instances"]}

    def bucket(self):
        self.s3.create_bucket(Bucket=(name := f"bucket-{uuid.uuid4().hex[:8]}"))
        return f"s3://{name}"


@pytest.fixture(scope="session")
def servers():
    with pytest.MonkeyPatch.context() as patch:
        # Its catalogue of public images takes seconds to load.
        patch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
        with moto.server() as url, Front(url) as front:
            for name, value in front.env.items():
                patch.setenv(name, value)
            yield Cloud(url), front


@pytest.fixture
def cloud(servers):
    return servers[0]


@pytest.fixture(autouse=True)
def front(servers):
    servers[1].reset()
    return servers[1]


@pytest.fixture
def fleet(capfd):
    """Runs `rollbox fleet`. Gives the report if it was asked for as JSON, else all that was printed."""

    def run(*arguments, code=0):
        try:
            ended = main(["fleet", *map(str, arguments)])
        except SystemExit as exit:
            ended = exit.code
        out, err = capfd.readouterr()
        assert ended == code, out + err
        return json.loads(out) if "--json" in arguments else out + err

    return run
