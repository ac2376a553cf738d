# A fleet of GPU workers for one queue. docs/fleet.md describes it.
terraform {
  required_version = ">= 1.6"

  required_providers {
    aws = {
      source  = "hashicorp/aws"
      version = "~> 6.0"
    }
    archive = {
      source  = "hashicorp/archive"
      version = "~> 2.4"
    }
  }
}

data "aws_region" "this" {}
data "aws_partition" "this" {}
data "aws_caller_identity" "this" {}

locals {
  region     = data.aws_region.this.region
  arn        = "arn:${data.aws_partition.this.partition}"
  account    = data.aws_caller_identity.this.account_id
  tags       = merge(var.tags, { "rollbox:fleet" = var.name })
  group_name = "${var.name}-workers"
  # Spelled out, so that the roles can be made before the group that needs them.
  group_arn = "${local.arn}:autoscaling:${local.region}:${local.account}:autoScalingGroup:*:autoScalingGroupName/${local.group_name}"
}
