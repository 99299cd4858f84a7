"""A torchrun worker that runs one job after another, each in a fresh fork.

Importing torch takes longer than a test's whole run, so tests share one torchrun. A job is a JSON line on the
rank's pipe; the answers are its process id and then its exit code.
"""

import gc
import json
import os
import runpy
import sys
import time
import traceback
from importlib import import_module
from pathlib import Path

THIRD_PARTY = [
    "datasets",
    "rich.console",
    "tomlkit",
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "torch.distributed.checkpoint",
    "torch.distributed.pipelining",
    "torch.nn.attention.varlen",
    "torch.utils.tensorboard",
    "torchdata.stateful_dataloader",
    "triton",
    "tyro",
]


def skip_help_text():
    """tyro reads the source of each config section for its help text, which takes a third of a tiny run."""
    import_module("tyro._docstrings").get_field_docstring = lambda *args: None


def run(job):
    log = os.open(job["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(job["env"])
    sys.argv = [job["module"], *job["args"]]
    sleep = time.sleep
    time.sleep = lambda seconds: sleep(0 if seconds == 2 else seconds)  # TorchTitan's wait after every run
    code = 0
    try:
        runpy.run_module(job["module"], run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else print(stop.code) or 1
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    os._exit(code)


def serve(folder):
    for name in THIRD_PARTY:
        import_module(name)
    skip_help_text()
    gc.freeze()  # or each fork would copy these modules' pages as it collects garbage
    rank = os.environ["RANK"]
    with (folder / f"jobs{rank}").open() as jobs, (folder / f"answers{rank}").open("w") as answers:
        for line in jobs:
            if not (pid := os.fork()):
                run(json.loads(line))
            print(pid, file=answers, flush=True)
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=answers, flush=True)


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
