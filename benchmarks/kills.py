"""SIGKILL at random moments of runs that keep finding faults. Nothing announced may be lost.

python benchmarks/kills.py [--kills 50]
"""

import argparse
import contextlib
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from kernfuzz.state.folder import StateFolder

# Every target fails within a few cases, so a run is nearly always saving, shrinking or replacing a finding.
KERNELS = """
import kernfuzz as kf

@kf.op(x=kf.Tensor(kf.Dim("n", 1, 16), kf.Dim("d", 1, 64)))
def double(x):
    return x * 2

def wrong(x):
    y = x * 2
    y[:, 8:] = 0
    return y

for kill in range({kills}):
    for number in range({targets}):
        kf.target(double, backend="numpy", name=f"wrong_{{kill}}_{{number}}")(wrong)
"""
TARGETS = 6
# A worker that outlives its run by this long was left behind.
LINGER_SECONDS = 30
KERNFUZZ = [sys.executable, "-u", "-m", "kernfuzz"]


def killed(folder, number, share):
    """What the run printed, and how many of its processes it left behind."""
    command = [*KERNFUZZ, "run", f"kernels.py::wrong_{number}_*", "--time", "1h", "--seed", str(number)]
    run = psutil.Popen([*command, "--max-findings", "1"], cwd=folder, stdout=subprocess.PIPE, text=True)
    # The first finding says how long one takes on this machine. The kill comes at some share of the second.
    output, announced = "", []
    while len(announced) < 2 and (line := run.stdout.readline()):
        output += line
        announced += [time.monotonic()] * ("; shrinking" in line)
    time.sleep(share * (announced[1] - announced[0]))
    children = run.children(recursive=True)
    run.kill()
    output += run.communicate()[0]
    assert run.returncode < 0, output

    def alive(process):
        with contextlib.suppress(psutil.Error):
            return process.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + LINGER_SECONDS
    while any(map(alive, children)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return output, sum(map(alive, children))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    kills = parser.parse_args().kills
    chance, output, left = random.Random(0), "", 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernels.py").write_text(KERNELS.format(kills=kills, targets=TARGETS))
        for number in range(kills):
            printed, orphans = killed(folder, number, chance.random())
            output, left = output + printed, left + orphans
        command = [*KERNFUZZ, "replay", "kernels.py", "--json", "replay.json"]
        subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL)
        cases = json.loads((folder / "replay.json").read_text())["cases"]
        state = StateFolder(folder / ".kernfuzz")
        records = [state.load(campaign) for campaign in state.ids()]
    failing = [case for case in cases if case["status"] == "failed"]
    announced = set(re.findall(r"(\w+): \w+ at case [\d,]+, saved", output))
    shrunk = set(re.findall(r"saved in corpus/\w+/(\w+)", output))
    lost = (announced - {case["target"] for case in failing}) | (shrunk - {case["id"] for case in failing})
    print(
        f"{kills} kills: {len(announced)} findings announced, {len(shrunk)} of them shrunk; {len(lost)} lost"
    )
    print(f"{len(failing)} of {len(cases)} saved cases replay and fail; {len(records)} campaigns open")
    print(f"{left} processes left behind")
    sys.exit(bool(lost or left or not announced or len(failing) < len(cases) or len(records) < kills))


if __name__ == "__main__":
    main()
