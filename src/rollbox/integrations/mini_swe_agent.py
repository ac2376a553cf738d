"""An environment for mini-swe-agent. Run as a module, it is that project's batch runner on rollbox."""

import os
import threading
from typing import Any

from rollbox.client import sync
from rollbox.integrations._hosts import from_extra
from rollbox.rollouts.grading._api import shared_host

with from_extra("mini-swe-agent"):
    from minisweagent import environments
    from minisweagent.environments.docker import DockerEnvironment, DockerEnvironmentConfig

__all__ = ["RollboxEnvironment"]


class _Config(DockerEnvironmentConfig):
    image: str = "host"
    sandbox: dict[str, Any] = {}  # noqa: RUF012


class RollboxEnvironment(DockerEnvironment):
    """It takes the Docker environment's configuration. `sandbox` holds the options of `Host.sandbox`."""

    _box: sync.Sandbox | None = None

    def __init__(self, **config: Any) -> None:
        super().__init__(config_class=_Config, **config)

    def _start_container(self) -> None:
        options = {"network": "outbound", "memory": "4GiB", "workdir": self.config.cwd} | self.config.sandbox
        self._box = shared_host().sandbox(self.config.image, **options)

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None) -> dict[str, Any]:
        """A fault of rollbox raises, and so ends the instance, where the model would take it for its own mistake."""
        assert self._box
        config, seconds = self.config, timeout or self.config.timeout
        result = self._box.exec(
            ["/bin/sh", "-c", 'exec "$@" 2>&1', "sh", *config.interpreter, action.get("command", "")],
            cwd=cwd or config.cwd,
            env={name: os.environ[name] for name in config.forward_env if name in os.environ} | config.env,
            timeout=seconds,
        )
        causes = {
            "timeout": f"The command timed out after {seconds} seconds.",
            "oom": "The command ran out of memory.",
        }
        output = {
            "output": (result.stdout + result.stderr).decode(errors="replace"),
            "returncode": -1 if result.status == "timeout" else result.exit_code,
            "exception_info": causes.get(result.status, ""),
        }
        self._check_finished(output)
        return output

    def cleanup(self) -> None:
        box, self._box = self._box, None
        if box:
            box.close()

    def __del__(self) -> None:
        # The collector may run this on rollbox's own thread, which cannot wait for itself.
        if self._box and threading.main_thread().is_alive():
            threading.Thread(target=self._box.close, daemon=True).start()


def _run_batch() -> None:
    from minisweagent.run.benchmarks import swebench

    # The runner gives an instance's image only to the environments that it knows by name.
    environments._ENVIRONMENT_MAPPING["docker"] = "rollbox.integrations.mini_swe_agent.RollboxEnvironment"
    swebench.app()


if __name__ == "__main__":
    _run_batch()
