import pytest

from rollbox.settings import load_settings
from tests.deploy.kubernetes.chart import CHART, EVERYTHING, helm, pod_of


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_helm_lint_passes(values):
    done = helm("lint", "--strict", CHART, values=values)
    assert done.returncode == 0, done.stdout + done.stderr


def test_settings_reach_rollbox_as_they_were_written(monkeypatch):
    for variable in pod_of(EVERYTHING)["containers"][0]["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "").replace("$$", "$"))
    settings = load_settings()
    assert {name: getattr(settings, name) for name in EVERYTHING["settings"]} == {
        **EVERYTHING["settings"],
        "dns": ("a", "b"),
    }


@pytest.mark.parametrize(
    ("values", "flags", "message"),
    [
        ({"privilege": "some"}, [], "privilege"),
        ({"drainSecs": 5}, [], "drainSecs"),
        ({"storage": {"hostPath": "/mnt"}}, [], "needs privilege: full"),
        ({}, ["--kube-version=1.31.0"], "Set privilege: full"),
    ],
)
def test_bad_values_are_refused_with_the_cause(values, flags, message):
    done = helm("template", CHART, *flags, values=values)
    assert done.returncode
    assert message in done.stderr
