"""sbatch, squeue, scancel, scontrol and srun, with the flags and signals in Slurm's manual pages.

Each listing by squeue starts the pending jobs and drops those that have ended.
"""

import os
import re
import signal
import sys

sys.path.insert(0, os.path.dirname(__file__))
from cluster_state import CLUSTER, condition, parse, record, resources, send, start


def sbatch(words):
    allowed = (
        "nodes= ntasks-per-node= gres= cpus-per-task= time= signal= requeue dependency= partition= account= "
        "constraint= job-name= comment= output= open-mode="
    )
    flags, (script,) = parse(words, allowed)
    with resources() as jobs:
        if len(jobs) >= int(condition("quota") or 99):
            raise SystemExit("sbatch: error: QOSMaxSubmitJobPerUserLimit")
        number = str(os.getpid())
        jobs[number] = {
            "state": "PENDING",
            "flags": flags,
            "script": script,
            "cwd": os.getcwd(),
            "groups": [],
            "environment": dict(os.environ),
        }
        record("created", flags["job-name"], flags)
    print(f"Submitted batch job {number}")


def advance(jobs, number):
    job, ended = jobs[number], f"{CLUSTER}/ended-{number}"
    flags = job["flags"]
    if job["state"] == "PENDING" and condition("busy") is None:
        log_pattern = os.path.join(job["cwd"], flags["output"])
        os.environ.clear()
        os.environ.update(job["environment"])  # the submitter's, whoever is listing
        batch = start(
            ["bash", "-c", 'trap : TERM; bash "$0"; touch "$1"', job["script"], ended],
            re.sub("%([%j])", lambda match: match[1].replace("j", number), log_pattern),
            job["cwd"],
            SLURM_JOB_ID=number,
            TASKS=str(int(flags["nodes"]) * int(flags["ntasks-per-node"])),
        )
        job.update(state="RUNNING", groups=[batch.pid], requeue=False)
    elif os.path.exists(ended):
        os.remove(ended)
        job.update(state="PENDING", groups=[])
        if not job["requeue"]:
            del jobs[number]


def squeue(words):
    flags, _ = parse(words, "me all noheader format= jobs=")
    partition = os.environ.get("SQUEUE_PARTITION")
    with resources() as jobs:
        for number in [] if "jobs" in flags else list(jobs):
            advance(jobs, number)
        for number, job in jobs.items():
            fields = {"i": number, "j": job["flags"]["job-name"], "k": job["flags"].get("comment", "(null)")}
            fields |= {"T": job["state"], "r": "Priority" if job["state"] == "PENDING" else "None"}
            if flags.get("jobs", number) == number and partition in (None, job["flags"].get("partition")):
                print(re.sub("%(.)", r"{\1}", flags["format"]).format(**fields))


def scancel(words):
    flags, (number,) = parse(words, "signal=")
    with resources() as jobs:
        job = jobs[number]
        if "signal" in flags:
            send(
                job["groups"][1:], signal.Signals[f"SIG{flags['signal']}"]
            )  # the tasks, not the batch script
        elif job["state"] == "PENDING":
            del jobs[number]
        elif job["state"] == "RUNNING":
            job.update(state="COMPLETING")
            send(job["groups"], signal.SIGTERM)
        else:
            job.update(requeue=False)


def scontrol(words):
    verb, number = words
    with resources() as jobs:
        job = jobs[number]
        assert verb == "requeue" and job["flags"]["requeue"]
        job.update(state="COMPLETING", requeue=True)
        record("requeued", job["flags"]["job-name"])
        send(job["groups"], signal.SIGTERM)


def srun(words):
    import subprocess

    signal.signal(signal.SIGTERM, lambda *_: None)
    if "SLURM_CPU_BIND" in os.environ:
        raise SystemExit("srun: error: CPU binding outside of job step allocation")
    first = next(index for index, word in enumerate(words) if not word.startswith("--"))
    parse(words[:first], "cpus-per-task= kill-on-bad-exit= wait= export=")
    with resources() as jobs:
        tasks = [
            subprocess.Popen(words[first:], env=os.environ | {"WORKER": str(number)}, start_new_session=True)
            for number in range(int(os.environ["TASKS"]))
        ]
        jobs[os.environ["SLURM_JOB_ID"]]["groups"] += [task.pid for task in tasks]
    codes = [task.wait() for task in tasks]
    sys.exit(max(code if code >= 0 else 128 - code for code in codes))


{tool.__name__: tool for tool in (sbatch, squeue, scancel, scontrol, srun)}[sys.argv[1]](sys.argv[2:])
