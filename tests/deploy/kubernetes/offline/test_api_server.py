"""A real API server, with no kubelet: it validates and stores all that it is given, and runs none of it."""

import contextlib
import json
import subprocess
import time

import httpx
import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.deploy.kubernetes.chart import CHART, EVERYTHING, FOLDER, helm, pod_of, server_programs
from tests.support.timing import eventually, scaled

pytestmark = pytest.mark.long

URL, TOKEN = "https://127.0.0.1:6443", "test-token"
STRICT = {"dryRun": "All", "fieldValidation": "Strict"}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder, (etcd, server) = tmp_path_factory.mktemp("kubernetes"), server_programs()
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    (folder / "key").write_bytes(key)
    (folder / "tokens").write_text(f"{TOKEN},admin,admin,system:masters\n")
    config = {
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": {"server": URL, "insecure-skip-tls-verify": True}}],
        "users": [{"name": "test", "user": {"token": TOKEN}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    (folder / "config").write_text(json.dumps(config))
    flags = {
        "etcd-servers": "http://127.0.0.1:2379",
        "bind-address": "127.0.0.1",
        "advertise-address": "198.51.100.1",
        "cert-dir": folder,
        "token-auth-file": folder / "tokens",
        "service-account-key-file": folder / "key",
        "service-account-signing-key-file": folder / "key",
        "service-account-issuer": URL,
        "service-cluster-ip-range": "192.0.2.0/24",
        "allow-privileged": "true",
        # No controller is here to make a namespace's account.
        "disable-admission-plugins": "ServiceAccount",
    }
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(open(folder / "log", "wb"))
        for command in (
            [etcd, f"--data-dir={folder}/etcd"],
            [server, *(f"--{k}={v}" for k, v in flags.items())],
        ):
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.kill)
        headers = {"Authorization": f"Bearer {TOKEN}"}
        http = httpx.Client(base_url=URL, verify=False, headers=headers, timeout=scaled(60), trust_env=False)

        def is_ready():
            if process.poll() is not None:
                pytest.fail((folder / "log").read_text()[-3000:])
            time.sleep(0.5)
            with contextlib.suppress(httpx.TransportError):
                return http.get("/api/v1/namespaces/default").is_success

        stack.enter_context(http)
        eventually(is_ready, 240)
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("KUBECONFIG", str(folder / "config"))
        yield http


def admit(api, spec):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec}
    return api.post("/api/v1/namespaces/default/pods", params=STRICT, json=pod)


def test_it_installs_upgrades_and_uninstalls(api):
    def run(*arguments, values=None):
        done = helm(*arguments, values=values)
        assert done.returncode == 0, done.stderr

    def stored():
        return api.get("/apis/apps/v1/namespaces/default/daemonsets/rollbox")

    def token():
        return api.get("/api/v1/namespaces/default/secrets/rollbox").json()["data"]["token"]

    run("install", "rollbox", CHART)
    first, pod = token(), stored().json()["spec"]["template"]["spec"]
    # A server that has a feature turned off drops its field without a word.
    assert (pod["hostUsers"], pod["containers"][0]["securityContext"]["procMount"]) == (False, "Unmasked")
    run("upgrade", "rollbox", CHART, values={"drainSeconds": 5})
    assert token() == first
    assert stored().json()["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] == 35
    run("upgrade", "rollbox", CHART, values=EVERYTHING)
    assert api.get("/apis/networking.k8s.io/v1/namespaces/default/networkpolicies/rollbox").is_success
    run("uninstall", "rollbox")
    assert stored().status_code == 404


def test_every_pod_is_admitted_and_a_wrong_one_is_not(api):
    cluster, service = yaml.safe_load_all((FOLDER / "kuberay.yaml").read_text())
    groups = [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]
    for spec in (pod_of({}), pod_of(EVERYTHING), *(group["template"]["spec"] for group in groups)):
        assert (answer := admit(api, spec)).status_code == 201, answer.text
    assert api.post("/api/v1/namespaces/default/services", params=STRICT, json=service).status_code == 201
    assert admit(api, pod_of({}) | {"hostUsers": True}).status_code == 422
    assert admit(api, pod_of({}) | {"hostUser": False}).status_code == 400
