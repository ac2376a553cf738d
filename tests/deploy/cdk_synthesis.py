"""Run by the CDK's own Python: synthesises every processor's stack at once, since loading the CDK is slow."""

import sys

from aws_cdk import App, Stack, Validations, aws_s3
from cdk_nag import AwsSolutionsChecks
from lab_stack import LabStack
from options import read_options

CONTEXTS = {
    "intel": {},
    "amd": {"instance_type": "amd", "zone": "us-east-1b", "stop_after_hours": "9", "volume_gib": 500},
    "graviton": {"instance_type": "graviton"},
}

app = App(outdir=sys.argv[1])
for name, context in CONTEXTS.items():
    LabStack(app, name, read_options(context.get))
# It shows that the checks are really run.
aws_s3.Bucket(Stack(app, "careless"), "Bucket")
Validations.of(app).add_plugins(AwsSolutionsChecks(app))
app.synth()
