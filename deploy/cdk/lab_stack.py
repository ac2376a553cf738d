"""The stack. It has no asset and looks nothing up, so it needs neither an account to synthesise nor a bootstrap."""

from aws_cdk import (
    Acknowledgment,
    CfnOutput,
    CfnParameter,
    Fn,
    LegacyStackSynthesizer,
    RemovalPolicy,
    Stack,
    Tags,
    Validations,
)
from aws_cdk import aws_ec2 as ec2
from aws_cdk import aws_iam as iam
from aws_cdk import aws_logs as logs
from aws_cdk import aws_s3 as s3
from constructs import Construct
from options import Options

_RESULTS = "lab"
# All that a Session Manager session needs. AWS's managed policy would also let the host read every parameter.
_SESSION_ACTIONS = [
    "ssm:UpdateInstanceInformation",
    "ssmmessages:CreateControlChannel",
    "ssmmessages:CreateDataChannel",
    "ssmmessages:OpenControlChannel",
    "ssmmessages:OpenDataChannel",
]
# The timer comes first, so that the host stops even if the rest fails. It counts from each boot, or its restart.
_FIRST_BOOT = """#!/bin/bash
set -eu
cat >/etc/systemd/system/rollbox-stop.timer <<END
[Unit]
Description=Stop this host if it has been forgotten
[Timer]
OnActiveSec={hours}h
[Install]
WantedBy=timers.target
END
cat >/etc/systemd/system/rollbox-stop.service <<END
[Service]
Type=oneshot
ExecStart=systemctl poweroff
END
systemctl daemon-reload
systemctl enable --now rollbox-stop.timer

echo 'export RESULTS={results} AWS_REGION={region}' >/etc/profile.d/rollbox-lab.sh
# An image that was built without KVM has yet to choose microVMs.
HOME=/root rollbox host setup
systemctl restart --no-block rollbox.service
"""


class LabStack(Stack):
    def __init__(self, scope: Construct, name: str, options: Options) -> None:
        super().__init__(
            scope,
            name,
            # The only one that needs no bootstrap: BootstraplessSynthesizer still deploys through its roles.
            synthesizer=LegacyStackSynthesizer(),
            description="A metal host for rollbox's density lab",
        )
        Tags.of(self).add("Project", "rollbox")
        bucket = self._bucket()
        host = self._host(options, self._vpc(options), self._role(bucket), bucket)
        CfnOutput(self, "InstanceId", value=host.ref)
        CfnOutput(self, "ResultsUrl", value=bucket.s3_url_for_object(_RESULTS))

    def _vpc(self, options: Options) -> ec2.Vpc:
        """A public subnet, since a NAT gateway would go on costing while the host is stopped."""
        vpc = ec2.Vpc(
            self,
            "Vpc",
            max_azs=1,
            nat_gateways=0,
            subnet_configuration=[ec2.SubnetConfiguration(name="Host", subnet_type=ec2.SubnetType.PUBLIC)],
            gateway_endpoints={
                "S3": ec2.GatewayVpcEndpointOptions(service=ec2.GatewayVpcEndpointAwsService.S3)
            },
        )
        if options.zone:
            vpc.public_subnets[0].node.default_child.availability_zone = options.zone
        group = logs.LogGroup(
            self, "FlowLogs", retention=logs.RetentionDays.ONE_WEEK, removal_policy=RemovalPolicy.DESTROY
        )
        vpc.add_flow_log("FlowLog", destination=ec2.FlowLogDestination.to_cloud_watch_logs(group))
        return vpc

    def _bucket(self) -> s3.Bucket:
        """CloudFormation deletes only an empty bucket, so destroying the stack never loses results."""
        bucket = s3.Bucket(
            self,
            "Results",
            encryption=s3.BucketEncryption.S3_MANAGED,
            block_public_access=s3.BlockPublicAccess.BLOCK_ALL,
            enforce_ssl=True,
            removal_policy=RemovalPolicy.DESTROY,
        )
        _accept(
            bucket, "S1", "It holds only timings, and a bucket for its access logs would outlast the stack."
        )
        return bucket

    def _role(self, bucket: s3.Bucket) -> iam.Role:
        statements = [
            iam.PolicyStatement(actions=_SESSION_ACTIONS, resources=["*"]),
            iam.PolicyStatement(
                actions=["s3:PutObject"], resources=[bucket.arn_for_objects(f"{_RESULTS}/*")]
            ),
        ]
        role = iam.Role(
            self,
            "HostRole",
            assumed_by=iam.ServicePrincipal("ec2.amazonaws.com"),
            inline_policies={"Host": iam.PolicyDocument(statements=statements)},
        )
        objects = f"<{self.resolve(self.get_logical_id(bucket.node.default_child))}.Arn>/{_RESULTS}/*"
        _accept(role, "IAM5[Resource::*]", "Session Manager's channels have no ARN to name.")
        _accept(role, f"IAM5[Resource::{objects}]", "Each sweep writes beneath a prefix of its own.")
        return role

    def _host(self, options: Options, vpc: ec2.Vpc, role: iam.Role, bucket: s3.Bucket) -> ec2.CfnInstance:
        image = CfnParameter(
            self,
            "Ami",
            type="AWS::EC2::Image::Id",
            description=f"From deploy/packer, with architecture={options.architecture}",
        )
        firewall = ec2.SecurityGroup(
            self, "Firewall", vpc=vpc, allow_all_outbound=False, description="No way in"
        )
        firewall.add_egress_rule(ec2.Peer.any_ipv4(), ec2.Port.HTTPS, "Session Manager, S3 and registries")
        subnet = vpc.public_subnets[0]
        script = _FIRST_BOOT.format(
            hours=options.stop_after_hours, results=bucket.s3_url_for_object(_RESULTS), region=self.region
        )
        disk = ec2.CfnInstance.EbsProperty(
            volume_size=options.volume_gib, volume_type="gp3", encrypted=True, delete_on_termination=True
        )
        host = ec2.CfnInstance(
            self,
            "Host",
            image_id=image.value_as_string,
            instance_type=options.instance_type,
            subnet_id=subnet.subnet_id,
            security_group_ids=[firewall.security_group_id],
            iam_instance_profile=iam.InstanceProfile(self, "HostProfile", role=role).instance_profile_name,
            block_device_mappings=[
                ec2.CfnInstance.BlockDeviceMappingProperty(device_name="/dev/xvda", ebs=disk)
            ],
            metadata_options=ec2.CfnInstance.MetadataOptionsProperty(
                http_endpoint="enabled", http_tokens="required", http_put_response_hop_limit=1
            ),
            instance_initiated_shutdown_behavior="stop",
            monitoring=True,
            user_data=Fn.base64(script),
        )
        host.node.add_dependency(subnet.internet_connectivity_established)
        Tags.of(host).add("Name", self.stack_name)
        _accept(host, "EC29", "The host is meant to be destroyed, so it has no termination protection.")
        return host


def _accept(construct: Construct, rule: str, reason: str) -> None:
    Validations.of(construct).acknowledge(Acknowledgment(id=f"AwsSolutions-{rule}", reason=reason))
