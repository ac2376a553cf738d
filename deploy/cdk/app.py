"""One metal rollbox host, and a bucket for its results. docs/aws.md has the steps and the options."""

import sys

from aws_cdk import App, Validations
from cdk_nag import AwsSolutionsChecks
from lab_stack import LabStack
from options import read_options


def main() -> None:
    app = App()
    try:
        options = read_options(app.node.try_get_context)
    except ValueError as error:
        sys.exit(f"rollbox: {error}")
    LabStack(app, options.name, options)
    Validations.of(app).add_plugins(AwsSolutionsChecks(app))
    app.synth()


if __name__ == "__main__":
    main()
