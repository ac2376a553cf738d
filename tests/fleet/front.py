"""Stands before moto for EC2, Auto Scaling and SSM, and adds what moto lacks.

That is root volume replacement, Run Command, failed launches, and a group's minimum size. Requests and replies go
through botocore's own serialisers and parsers, so their shapes are those of AWS's service models.
"""

import http.client
import json
import re
import threading
import uuid
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from rollbox.aws.clients import client

SERVICES = ("EC2", "AUTO_SCALING", "SSM")


class Refusal(Exception):
    def __init__(self, code, message, status=400):
        self.code, self.message, self.status = code, message, status


def xml(**fields):
    return "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())


class Front:
    def __init__(self, moto_url):
        self._moto = urlsplit(moto_url).netloc
        self._groups = client("autoscaling", endpoint=moto_url)
        self._lock = threading.RLock()
        self.reset()

    def reset(self):
        self.calls, self.tasks, self.commands, self.activities = [], [], {}, []
        self.roots = {}
        """By instance: the id of its root volume, and when that was attached."""
        self.script = lambda instance, text: (0, "")
        """What a command does: its exit code and output, or None while it runs."""
        self.task_ends_as = "succeeded"
        self.shortfall = 0
        """How many instances each group wants and cannot get. moto launches all at once."""
        self.before = self.after = lambda action, parameters: None
        """May raise a `Refusal`. From `after`, that is a reply that was lost."""

    def made(self, action):
        return [parameters for _, name, parameters in self.calls if name == action]

    def _answer(self, headers, body):
        service = re.search(r"/([\w-]+)/aws4_request", headers["Authorization"])[1]
        parameters = json.loads(body) if service == "ssm" else dict(parse_qsl(body.decode()))
        action = headers["X-Amz-Target"].partition(".")[2] if service == "ssm" else parameters["Action"]

        def forward():
            connection = http.client.HTTPConnection(self._moto)
            connection.request("POST", "/", body, dict(headers))
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

        try:
            with self._lock:
                self.calls.append((service, action, parameters))
                self.before(action, parameters)
                own = getattr(self, f"_{action}", None)
                reply = own(parameters, forward) if own else forward()
                self.after(action, parameters)
                return reply
        except Refusal as refusal:
            if service == "ssm":
                return refusal.status, json.dumps({"__type": refusal.code, "Message": refusal.message})
            error = xml(Error=xml(Code=refusal.code, Message=escape(refusal.message)))
            return refusal.status, xml(Response=xml(Errors=error)) if service == "ec2" else xml(
                ErrorResponse=error
            )

    def _DescribeInstances(self, _, forward):
        status, text = forward()
        tree = ElementTree.fromstring(text)
        for instance in tree.findall(".//{*}instancesSet/{*}item"):
            if root := self.roots.get(instance.findtext("{*}instanceId")):
                disk = instance.find("{*}blockDeviceMapping/{*}item/{*}ebs")
                disk.find("{*}volumeId").text, disk.find("{*}attachTime").text = root[0], root[1].isoformat()
        return status, ElementTree.tostring(tree, encoding="unicode")

    def _CreateReplaceRootVolumeTask(self, given, _):
        task = next((each for each in self.tasks if each["ClientToken"] == given["ClientToken"]), None)
        if task is None:
            assert given["TagSpecification.1.ResourceType"] == "replace-root-volume-task"
            self.tasks.append(
                task := given | {"id": f"replacevol-{len(self.tasks):017x}", "state": "pending"}
            )
        return 200, xml(CreateReplaceRootVolumeTaskResponse=xml(replaceRootVolumeTask=self._task(task)))

    def _DescribeReplaceRootVolumeTasks(self, given, _):
        assert given["Filter.1.Name"] == "instance-id"
        tasks = [task for task in self.tasks if task["InstanceId"] == given["Filter.1.Value.1"]]
        for task in tasks:
            if task["state"] == "in-progress" and self.task_ends_as == "succeeded":
                self.roots[task["InstanceId"]] = f"vol-{uuid.uuid4().hex[:17]}", datetime.now(UTC)
            task["state"] = {"pending": "in-progress", "in-progress": self.task_ends_as}.get(
                task["state"], task["state"]
            )
        items = "".join(xml(item=self._task(task)) for task in tasks)
        return 200, xml(DescribeReplaceRootVolumeTasksResponse=xml(replaceRootVolumeTaskSet=items))

    def _task(self, task):
        tag = xml(key=task["TagSpecification.1.Tag.1.Key"], value=task["TagSpecification.1.Tag.1.Value"])
        identity = xml(replaceRootVolumeTaskId=task["id"], instanceId=task["InstanceId"])
        return identity + xml(taskState=task["state"], tagSet=xml(item=tag))

    def _SendCommand(self, given, _):
        assert given["DocumentName"] == "AWS-RunShellScript"
        assert 1 <= int(given["Parameters"]["executionTimeout"][0]) <= 172800
        name = str(uuid.uuid4())
        self.commands[name] = {
            "instance": given["InstanceIds"][0],
            "text": "\n".join(given["Parameters"]["commands"]),
        }
        return 200, json.dumps({"Command": {"CommandId": name, "Status": "Pending"}})

    def _GetCommandInvocation(self, given, _):
        command = self.commands[given["CommandId"]]
        # Run Command is eventually consistent.
        if "result" not in command:
            command["result"] = None
            raise Refusal("InvocationDoesNotExist", "")
        command["result"] = command["result"] or self.script(command["instance"], command["text"])
        code, output = command["result"] or (-1, "")
        status = {-1: "InProgress", 0: "Success"}.get(code, "Failed")
        reply = {
            "Status": status,
            "StatusDetails": status,
            "ResponseCode": code,
            "StandardErrorContent": output,
        }
        return 200, json.dumps(reply)

    def _DescribeAutoScalingGroups(self, _, forward):
        status, text = forward()
        return status, re.sub(
            r"(?<=<DesiredCapacity>)\d+", lambda size: str(int(size[0]) + self.shortfall), text
        )

    def _DescribeScalingActivities(self, given, _):
        common = xml(
            AutoScalingGroupName=given["AutoScalingGroupName"], StartTime="2026-01-01T00:00:00Z", Cause=""
        )
        members = "".join(xml(member=common + xml(**activity)) for activity in self.activities)
        return 200, xml(
            DescribeScalingActivitiesResponse=xml(DescribeScalingActivitiesResult=xml(Activities=members))
        )

    def _TerminateInstanceInAutoScalingGroup(self, given, forward):
        self._keep_minimum(given["InstanceId"], given)
        return forward()

    def _EnterStandby(self, given, forward):
        self._keep_minimum(given["InstanceIds.member.1"], given)
        return forward()

    def _ExitStandby(self, given, forward):
        found = self._groups.describe_auto_scaling_instances(InstanceIds=[given["InstanceIds.member.1"]])
        if found["AutoScalingInstances"][0]["LifecycleState"] != "Standby":
            raise Refusal("ValidationError", "The instance is not in Standby.")
        return forward()

    def _keep_minimum(self, instance, given):
        found = self._groups.describe_auto_scaling_instances(InstanceIds=[instance])["AutoScalingInstances"]
        if not found or (given["Action"] == "EnterStandby" and found[0]["LifecycleState"] != "InService"):
            raise Refusal("ValidationError", f"The instance {instance} is not in InService.")
        names = [found[0]["AutoScalingGroupName"]]
        [group] = self._groups.describe_auto_scaling_groups(AutoScalingGroupNames=names)["AutoScalingGroups"]
        if given["ShouldDecrementDesiredCapacity"] == "true" and group["DesiredCapacity"] <= group["MinSize"]:
            raise Refusal("ValidationError", "This would violate the group's min size constraint.")

    def __enter__(self):
        front = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                status, text = front._answer(
                    self.headers, self.rfile.read(int(self.headers["Content-Length"]))
                )
                self.send_response(status)
                self.send_header("Content-Length", str(len(text.encode())))
                self.end_headers()
                self.wfile.write(text.encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        url = f"http://127.0.0.1:{self._server.server_port}"
        self.env = {f"AWS_ENDPOINT_URL_{service}": url for service in SERVICES}
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
