"""Starts the processes of a job, each of which runs one function of `job_scripts.py`."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

HERE = Path(__file__).parent
PATIENCE = 240
# Of the two namespaces. Each has others too, at which nothing should listen.
ADDRESSES = ["10.77.0.1", "10.77.0.2"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Job:
    def __init__(self, script, devices=(2, 2), settings=None, coordinator="127.0.0.1", prefixes=None):
        """`devices`, `settings` and `prefixes` have an item for each process."""
        self._folder = tempfile.TemporaryDirectory()
        self.processes = []
        address = f"{coordinator}:{free_port()}"
        inherited = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
        for index, count in enumerate(devices):
            environment = inherited | {
                "JAX_NUM_CPU_DEVICES": str(count),
                "PYTHONPATH": str(HERE.parent / "sharding"),
                "TENON_CPU_THREADS": "1",
                **(settings[index] if settings else {}),
            }
            command = [sys.executable, "-u", HERE / "job_scripts.py", script, address, len(devices), index]
            with self._log(index).open("w") as log:
                self.processes.append(
                    subprocess.Popen(
                        [*(prefixes[index] if prefixes else ()), *map(str, command)],
                        env=environment,
                        stdout=log,
                        stderr=log,
                    )
                )

    def _log(self, index):
        return Path(self._folder.name, str(index))

    def output(self, index):
        return self._log(index).read_text()

    def wait_for(self, index, text):
        deadline = time.monotonic() + PATIENCE
        while True:
            is_over = self.processes[index].poll() is not None or time.monotonic() > deadline
            if text in self.output(index):
                return
            assert not is_over, self.output(index)
            time.sleep(0.05)

    def finish(self, index, status=0):
        assert self.processes[index].wait(PATIENCE) == status, self.output(index)
        return self.output(index)

    def finish_all(self):
        for index, process in enumerate(self.processes):
            process.wait(PATIENCE)
            assert process.returncode == 0, "\n".join(map(self.output, range(index, len(self.processes))))
        return list(map(self.output, range(len(self.processes))))

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
        self._folder.cleanup()


@contextmanager
def linked_namespaces():
    """Two network namespaces with a cable between them. Gives the prefix that runs a command in each."""
    with ExitStack() as stack:

        def hold(*unshare):
            command = [*unshare, "--net", "sh", "-c", "echo made; exec cat"]
            holder = stack.enter_context(subprocess.Popen(command, stdin=-1, stdout=-1))
            assert holder.stdout.readline() == b"made\n", "Network namespaces cannot be made here."
            return holder.pid, [
                "nsenter",
                f"--target={holder.pid}",
                "--user",
                "--net",
                "--preserve-credentials",
            ]

        def configure(prefix, *commands):
            subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

        _, first = hold("unshare", "--map-root-user")
        pid, second = hold(*first, "unshare")
        configure(first, f"link add cable type veth peer name cable netns {pid}")
        for host, prefix in enumerate((first, second), 1):
            configure(
                prefix,
                "link add decoy type veth peer name other",
                f"address add 10.75.0.{host}/24 dev decoy",
                f"address add 10.76.0.{host}/24 dev cable",
                f"address add {ADDRESSES[host - 1]}/24 dev cable",
                *(f"link set {name} up" for name in ("lo", "cable", "decoy", "other")),
            )
        deadline = time.monotonic() + PATIENCE
        for prefix in (first, second):
            while b"state UP" not in subprocess.check_output([*prefix, "ip", "link", "show", "cable"]):
                assert time.monotonic() < deadline, "The cable has no carrier."
                time.sleep(0.05)
        yield first, second
