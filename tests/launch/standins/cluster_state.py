"""What the stand-ins share: a locked JSON file of resources, and processes that play machines."""

import contextlib
import fcntl
import json
import os
import signal

CLUSTER = os.environ["CLUSTER"]


@contextlib.contextmanager
def resources():
    with open(f"{CLUSTER}/lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with open(f"{CLUSTER}/resources.json") as file:
            state = json.load(file)
        yield state
        with open(f"{CLUSTER}/resources.new", "w") as file:
            json.dump(state, file)
        os.replace(f"{CLUSTER}/resources.new", f"{CLUSTER}/resources.json")


def condition(name):
    """The text of a file that the test has put in $CLUSTER, or None."""
    with contextlib.suppress(FileNotFoundError), open(f"{CLUSTER}/{name}") as file:
        return file.read()


def record(event, name, flags=None):
    with open(f"{CLUSTER}/events.jsonl", "a") as file:
        file.write(json.dumps([event, name, flags]) + "\n")


def parse(words, allowed):
    """Refuses a flag that is not in `allowed`, where a name that ends in = takes a value."""
    flags, positional = {}, []
    for word in words:
        name, equals, value = word.partition("=")
        if not word.startswith("--"):
            positional.append(word)
        elif name[2:] + equals in allowed.split():
            flags[name[2:]] = value if equals else True
        else:
            raise SystemExit(f"unrecognized arguments: {word}")
    return flags, positional


def start(command, output=os.devnull, cwd=None, **variables):
    import subprocess

    with open(output, "a") as file:
        options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, "start_new_session": True}
        return subprocess.Popen(command, cwd=cwd, env=os.environ | variables, **options)


def send(groups, number=signal.SIGKILL):
    for group in sorted(groups, key=lambda group: group == os.getpgrp()):  # a machine may end itself
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)
