"""Runs containers' own commands and variables as local processes, where there is no engine."""

import os
import shutil
import subprocess
import sys

from harness.commands import run
from harness.deployments import instructions, last
from harness.ports import free_ports
from harness.programs import ROOT
from harness.server import wait_for


def build_image(folder):
    """Follows the Dockerfile's copies and installs, with `folder` as the root."""
    run(sys.executable, "-m", "venv", folder / "venv")
    for keyword, arguments in instructions("WORKDIR|COPY|RUN"):
        if keyword == "WORKDIR":
            workdir = folder / arguments.lstrip("/")
        elif keyword == "COPY":
            *names, target = arguments.split()
            (workdir / target).mkdir(parents=True, exist_ok=True)
            for name in names:
                _copy(ROOT / name, workdir / target)
        elif arguments.startswith("pip "):
            run("sh", "-c", arguments, cwd=workdir, env={"PATH": search_path(folder)})
    return folder


def search_path(image):
    return os.pathsep.join([f"{image}/venv/bin", f"{ROOT}/.envs/tools/bin", os.defpath])


def _copy(source, folder):
    if source.is_dir():
        shutil.copytree(source, folder, dirs_exist_ok=True)
    else:
        shutil.copy(source, folder)


class LocalEngine:
    """`addresses` stands in for the network: it maps what containers dial to loopback."""

    def __init__(self, image, folder):
        self.addresses = {}
        self.folder = folder
        self._image = image
        self._processes = {}

    def start(self, name, container, *further, local=None):
        """Returns its health check. `further` and `local` move it to free ports."""
        volume = self.folder / name
        volume.mkdir()
        paths = {"/src/": f"{self._image}/src/", "/data": str(volume), last("VOLUME"): str(volume)}

        def moved(text):
            for theirs, ours in (self.addresses | (local or {}) | paths).items():
                text = text.replace(theirs, ours)
            return text.replace("0.0.0.0", "127.0.0.1")

        variables = {key: moved(value) for key, value in container.variables.items()}
        env = os.environ | variables | {"PATH": search_path(self._image)}
        with (self.folder / f"{name}.log").open("w") as log:
            self._processes[name] = subprocess.Popen(
                [*map(moved, container.command), *further],
                env=env,
                cwd=volume,
                stdout=log,
                stderr=log,
            )
        check = [*map(moved, container.health_check or [])]
        return lambda: subprocess.run(check, env=env, capture_output=True).returncode == 0

    def start_server(self, name, container):
        """Returns its address and its health check, once that passes."""
        address, metrics = (f"127.0.0.1:{port}" for port in free_ports(2))
        local = {container.variables["CALIBFEED_LISTEN"]: address, "0.0.0.0:9090": metrics}
        healthy = self.start(name, container, local=local)
        self.wait_until(name, healthy)
        return address, healthy

    def wait_until(self, name, ready):
        def up():
            assert self._processes[name].poll() is None, self.log(name)[-3000:]
            return ready()

        wait_for(up, 300)

    def finish(self, name):
        """Waits for a clean exit, and returns the output."""
        assert self._processes[name].wait(300) == 0, self.log(name)[-3000:]
        return self.log(name)

    def stop(self, name):
        self._processes[name].terminate()
        return self.finish(name)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def close(self):
        for process in self._processes.values():
            process.kill()
            process.wait()
