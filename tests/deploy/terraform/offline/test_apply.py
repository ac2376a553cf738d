import json
import subprocess

from rollbox.aws.clients import client
from tests.deploy.terraform_tools import MODULE, tofu


def describe(name):
    return client("autoscaling").describe_auto_scaling_groups(AutoScalingGroupNames=[name])[
        "AutoScalingGroups"
    ][0]


def test_it_is_valid_and_formatted(project):
    assert "Warning" not in project.run("validate")
    subprocess.run([tofu(), "fmt", "-check", "-diff", MODULE], check=True)


def test_bad_variables_are_refused_with_their_cause(project, variables):
    wrong = {
        "name": "My Lab",
        "rollbox_source": "rollbox",
        "collaborators": ["*"],
        "datasets": {"../etc": "x"},
    }
    project.write(**variables | wrong)
    try:
        said = project.run("plan", code=1)
    finally:
        project.write(**variables)
    assert all(cause in said for cause in ("lower-case", "a .whl file", "IAM ARNs", "A name has"))


def test_the_group_is_empty_and_may_launch_anywhere(applied):
    group = describe(applied["group"])
    subnets = {each["SubnetId"] for each in client("ec2").describe_subnets()["Subnets"]}
    assert set(group["VPCZoneIdentifier"].split(",")) == subnets and len(subnets) > 2
    assert (group["MinSize"], group["DesiredCapacity"], group["MaxSize"]) == (0, 0, 2)
    policy = group["MixedInstancesPolicy"]
    types = [each["InstanceType"] for each in policy["LaunchTemplate"]["Overrides"]]
    assert types == ["g6e.2xlarge", "g6e.4xlarge", "g6e.8xlarge"]
    assert policy["InstancesDistribution"]["OnDemandPercentageAboveBaseCapacity"] == 0


def test_machines_and_the_bucket_are_closed(applied):
    ec2, s3, bucket = client("ec2"), client("s3"), applied["queue"].removeprefix("s3://")
    [template] = ec2.describe_launch_templates()["LaunchTemplates"]
    versions = ec2.describe_launch_template_versions(LaunchTemplateId=template["LaunchTemplateId"])
    data = versions["LaunchTemplateVersions"][0]["LaunchTemplateData"]
    assert data["MetadataOptions"]["HttpTokens"] == "required"
    assert data["BlockDeviceMappings"][0]["Ebs"]["Encrypted"] and data["KeyName"].startswith("lab-")
    [rules] = ec2.describe_security_groups(GroupIds=data["SecurityGroupIds"])["SecurityGroups"]
    assert [(rule["ToPort"], rule["IpRanges"][0]["CidrIp"]) for rule in rules["IpPermissions"]] == [
        (22, "203.0.113.7/32")
    ]
    assert bucket.startswith("lab-")
    assert all(s3.get_public_access_block(Bucket=bucket)["PublicAccessBlockConfiguration"].values())
    assert s3.get_bucket_encryption(Bucket=bucket)["ServerSideEncryptionConfiguration"]["Rules"]
    statements = applied["bucket_policy"]["Statement"]
    assert {each["Action"] for each in statements if each["Effect"] == "Allow"} == {
        "s3:GetObject",
        "s3:ListBucket",
    }


def test_new_objects_in_the_queue_call_the_waker(applied):
    found = client("s3").get_bucket_notification_configuration(Bucket=applied["queue"].removeprefix("s3://"))
    [hook] = found["LambdaFunctionConfigurations"]
    assert hook["LambdaFunctionArn"].endswith(":lab-waker")
    assert [rule["Value"] for rule in hook["Filter"]["Key"]["FilterRules"] if rule["Value"]] == [
        "queue/pending/"
    ]


def test_another_apply_leaves_a_woken_fleet_alone(project, applied):
    groups = client("autoscaling")
    groups.set_desired_capacity(AutoScalingGroupName=applied["group"], DesiredCapacity=1)
    try:
        project.run("plan", "-out=again")
        plan = json.loads(project.run("show", "-json", "again"))
    finally:
        groups.set_desired_capacity(AutoScalingGroupName=applied["group"], DesiredCapacity=0)
    changes = {each["address"]: each["change"] for each in plan["resource_changes"]}
    assert changes["module.fleet.aws_autoscaling_group.workers"]["after"]["desired_capacity"] == 1
    template = changes["module.fleet.aws_launch_template.worker"]
    assert template["after"]["user_data"] == template["before"]["user_data"]
    # moto loses a new bucket's tags, and mixes a template's own with those for its instances. So some are updated.
    replaced = {name for name, change in changes.items() if {"create", "delete"} & set(change["actions"])}
    assert replaced <= {"module.fleet.aws_s3_bucket_policy.this"}
