"""An Auto Scaling group: its size, its members, and what it last tried to launch."""

from typing import Any

from msgspec import Struct

from rollbox.aws.clients import client, explained
from rollbox.errors import InvalidInput


class Instance(Struct, frozen=True):
    id: str
    type: str
    zone: str
    state: str
    protected: bool

    @property
    def counts(self) -> bool:
        """Whether it fills a place of the desired capacity."""
        return self.state.startswith(("Pending", "InService"))


class Shape(Struct, frozen=True):
    least: int
    desired: int
    most: int
    instances: tuple[Instance, ...] = ()
    suspended: tuple[str, ...] = ()


class Group:
    def __init__(self, name: str, region: str | None = None) -> None:
        if not name.strip():
            raise InvalidInput("the name of the Auto Scaling group is empty")
        self.name, self.api = name, client("autoscaling", region=region)

    def shape(self) -> Shape:
        with explained(f"read the group {self.name}"):
            found = self.api.describe_auto_scaling_groups(AutoScalingGroupNames=[self.name])
        if not found["AutoScalingGroups"]:
            raise InvalidInput(f"there is no Auto Scaling group {self.name!r} in {self.api.meta.region_name}")
        [group] = found["AutoScalingGroups"]
        return Shape(
            group["MinSize"],
            group["DesiredCapacity"],
            group["MaxSize"],
            tuple(map(_instance, group.get("Instances", ()))),
            tuple(process["ProcessName"] for process in group.get("SuspendedProcesses", ())),
        )

    def resize(self, desired: int) -> None:
        with explained(f"resize the group {self.name}"):
            self.api.set_desired_capacity(AutoScalingGroupName=self.name, DesiredCapacity=desired)

    def set_ceiling(self, most: int) -> None:
        """A call of its own, since the right to update a group is far wider than that to resize it."""
        with explained(f"set the ceiling of the group {self.name}"):
            self.api.update_auto_scaling_group(AutoScalingGroupName=self.name, MaxSize=most)

    def activities(self) -> list[dict[str, Any]]:
        """The latest, newest first."""
        with explained(f"read the activities of the group {self.name}"):
            found = self.api.describe_scaling_activities(AutoScalingGroupName=self.name, MaxRecords=20)
        return sorted(found["Activities"], key=lambda activity: activity["StartTime"], reverse=True)


def find_member(api: Any, instance_id: str) -> tuple[str, Instance] | None:
    """The name of the group that an instance is in, and how it stands there."""
    with explained(f"find the group of {instance_id}"):
        found = api.describe_auto_scaling_instances(InstanceIds=[instance_id])["AutoScalingInstances"]
    return (found[0]["AutoScalingGroupName"], _instance(found[0])) if found else None


def _instance(given: dict[str, Any]) -> Instance:
    return Instance(
        given["InstanceId"],
        given.get("InstanceType", ""),
        given["AvailabilityZone"],
        given["LifecycleState"],
        given["ProtectedFromScaleIn"],
    )
