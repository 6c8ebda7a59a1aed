"""Runs `python -m kernfuzz` for the tests, from a process that has imported it, to save that time.

Each line of standard input is a request in JSON, and each line of output the exit code, or null at a timeout.
"""

import json
import os
import runpy
import sys

import psutil

import kernfuzz.cli.commands  # noqa: F401


def become(request):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(request["output"], os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(1, 2)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.path[0], sys.argv[1:] = os.getcwd(), request["arguments"]
    runpy.run_module("kernfuzz", run_name="__main__", alter_sys=True)
    sys.exit()


for request in map(json.loads, sys.stdin):
    child = psutil.Process(os.fork() or become(request))
    try:
        print(json.dumps(child.wait(request["timeout"])), flush=True)
    except psutil.TimeoutExpired:
        child.kill()
        child.wait()
        print("null", flush=True)
