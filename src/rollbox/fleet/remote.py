"""Shell commands on an instance, through Systems Manager, so that no port need be open."""

import time
from collections.abc import Callable
from typing import Any

from rollbox.aws.clients import error_code, explained
from rollbox.errors import Fault

LONGEST_SECONDS = 172_800
"""The most that the document AWS-RunShellScript allows."""

_DELIVERY_SECONDS = 120
_UNFINISHED = ("Pending", "InProgress", "Delayed", "Cancelling")


def run(ssm: Any, instance_id: str, script: str, seconds: float, pause: Callable[[], None]) -> None:
    """Raises `Fault`, with the end of the script's output, unless it exits with 0 in time."""
    try:
        with explained("send a command"):
            sent = ssm.send_command(
                InstanceIds=[instance_id],
                DocumentName="AWS-RunShellScript",
                Comment="rollbox fleet recycle",
                TimeoutSeconds=_DELIVERY_SECONDS,
                Parameters={"commands": [script], "executionTimeout": [str(max(1, int(seconds)))]},
            )
    except Fault as error:
        if error_code(error) != "InvalidInstanceId":
            raise
        raise Fault(
            "Systems Manager cannot reach it: it needs the SSM agent, and AmazonSSMManagedInstanceCore in its role"
        ) from None
    deadline = time.monotonic() + seconds + 2 * _DELIVERY_SECONDS
    problem = "it never ended"
    while time.monotonic() < deadline:
        pause()
        try:
            with explained("follow a command"):
                found = ssm.get_command_invocation(
                    CommandId=sent["Command"]["CommandId"], InstanceId=instance_id
                )
        except Fault as error:
            # A new command is unknown for a while, and a drain of hours must outlast an outage.
            problem = str(error)
            continue
        if found["Status"] == "Success":
            return
        if found["Status"] not in _UNFINISHED:
            raise Fault(f"`{script}` {_ending(found)}")
    raise Fault(f"`{script}` gave no result: {problem}")


def _ending(found: dict[str, Any]) -> str:
    code = found.get("ResponseCode", -1)
    status = found.get("StatusDetails") or found["Status"]
    how = f"exited with {code}" if found["Status"] == "Failed" and code > 0 else f"ended as {status}"
    output = f"{found.get('StandardOutputContent', '')}\n{found.get('StandardErrorContent', '')}"
    tail = " ".join(output.split())[-400:]
    return f"{how}: {tail}" if tail else how
