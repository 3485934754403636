"""`gcloud compute tpus queued-resources`, with the flags and states in gcloud 528's source.

Each `list` moves every resource one state on. A worker is the start-up script, run in a folder of its own.
"""

import json
import os
import re
import sys

sys.path.insert(0, os.path.dirname(__file__))
from cluster_state import CLUSTER, condition, parse, record, resources, send, start

FLAGS = {
    "create": "accelerator-type= runtime-version= node-id= spot reserved labels= metadata-from-file= "
    "network= subnetwork= service-account= internal-ips valid-until-duration= async",
    "delete": "force async",
    "list": "format=",
    "describe": "",
    "preempt": "notice",  # for the tests: gcloud has no such command
}
HOSTS = {"v5litepod-1": 1, "v5litepod-8": 1, "v5litepod-16": 4, "v5p-16": 2}


def create(state, name, flags):
    if name in state:
        raise SystemExit("ALREADY_EXISTS")
    if len(state) >= int(condition("quota") or 99):
        record("refused", name)
        raise SystemExit(
            "RESOURCE_EXHAUSTED: Quota limit 'TPUV5sLitepodPerProjectPerZone' has been exceeded."
        )
    key, label = flags["labels"].split("=")
    assert all(re.fullmatch(r"[a-z0-9-]{1,63}", word) for word in (name, flags["node-id"], key, label))
    metadata = {}
    for kind, path in (pair.split("=") for pair in flags["metadata-from-file"].split(",")):
        with open(path, encoding="utf-8") as file:
            metadata[kind] = file.read()
    state[name] = {
        "name": f"projects/{flags['project']}/locations/{flags['zone']}/queuedResources/{name}",
        "state": {"state": "WAITING_FOR_RESOURCES"},
        "tpu": {"nodeSpec": [{"node": {"labels": {key: label}, "metadata": metadata}}]},
        "homes": [f"{CLUSTER}/machines/{label}-w-{n}" for n in range(HOSTS[flags["accelerator-type"]])],
        "groups": [],
    }
    record("created", name, flags)


def run_on_workers(resource, kind):
    script = resource["tpu"]["nodeSpec"][0]["node"]["metadata"][kind]
    for number, home in enumerate(resource["homes"]):
        os.makedirs(home, exist_ok=True)
        with open(f"{home}/{kind}", "w", encoding="utf-8") as file:
            file.write(script)
        yield start(["bash", f"{home}/{kind}"], cwd=home, HOME=home, WORKER=str(number))


def advance(state, name):
    resource = state[name]
    status = resource["state"]
    match status["state"]:
        case "WAITING_FOR_RESOURCES" if condition("busy") is None:
            status["state"] = "PROVISIONING"
        case "PROVISIONING" if reason := condition("provisioning-error"):
            resource["state"] = {"state": "FAILED", "failedData": {"error": {"message": reason}}}
        case "PROVISIONING" if condition("slow-provisioning") is None:
            status["state"] = "ACTIVE"
            resource["groups"] = [worker.pid for worker in run_on_workers(resource, "startup-script")]
        case "SUSPENDING":
            status["state"] = "DELETING" if status["stateInitiator"] == "USER" else "SUSPENDED"
        case "DELETING":
            del state[name]


def suspend(resource, initiator):
    resource["state"] = {"state": "SUSPENDING", "stateInitiator": initiator}
    groups, resource["groups"] = resource["groups"], []
    return groups


def delete(resource, name, flags):
    status = resource["state"]["state"]
    if status in ("PROVISIONING", "SUSPENDING", "DELETING") or (status == "ACTIVE" and "force" not in flags):
        raise SystemExit(f"DeleteQueuedResource is not supported when state is {status}")
    record("deleted", name)
    if status == "ACTIVE":
        return suspend(resource, "USER")
    resource["state"] = {"state": "DELETING"}
    return []


def main(group, verb, *words):
    assert group == "queued-resources"
    flags, names = parse(words, FLAGS[verb] + " project= zone= quiet")
    if "WORKER" in os.environ and condition("tpu-forbidden") is not None:
        raise SystemExit("PERMISSION_DENIED")
    place = f"projects/{flags['project']}/locations/{flags['zone']}/"
    doomed = []
    with resources() as state:
        here = [name for name in state if state[name]["name"].startswith(place)]
        if verb == "create":
            create(state, names[0], flags)
        elif verb == "list":
            for name in here:
                advance(state, name)
            print(json.dumps([state[name] for name in here if name in state]))
        elif names[0] not in here:
            raise SystemExit("NOT_FOUND")
        elif verb == "delete":
            doomed = delete(state[names[0]], names[0], flags)
        elif verb == "preempt":
            for script in list(
                run_on_workers(state[names[0]], "shutdown-script") if "notice" in flags else []
            ):
                script.wait()
            send(suspend(state[names[0]], "SERVICE"))
    send(doomed)
    if verb == "create" and condition("lost-reply") is not None:
        raise SystemExit("Connection reset by peer")


main(*sys.argv[1:])
