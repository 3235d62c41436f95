"""Plays the programs around a job, for tpu_api.py: `job_stand_ins.py PROGRAM ARGUMENT...`."""

import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

CLOUD = Path(os.environ["CLOUD"])


def record(program, arguments):
    """Notes the call, and gives the number of earlier ones."""
    with open(CLOUD / f"{program}.calls", "a+") as calls:
        calls.write(json.dumps(arguments) + "\n")
        calls.seek(0)
        return len(calls.readlines()) - 1


def python3(*arguments):
    """The real thing, except that it installs nothing."""
    if arguments[:2] == ("-m", "venv"):
        record("venv", arguments[2:])
        shutil.copytree(CLOUD / "vm-bin", Path(arguments[-1], "bin"), dirs_exist_ok=True)
        shutil.copy(CLOUD / "vm-bin/python3", Path(arguments[-1], "bin/python"))
    elif arguments[:2] == ("-m", "pip"):
        record("pip", arguments[2:])
        sys.exit(os.environ.get("PIP_ERROR"))
    else:
        os.execv(sys.executable, [sys.executable, "-S", *arguments])


python = python3


def tputrain(*arguments):
    def interrupted(*_):
        print("Wrote a checkpoint.", flush=True)
        sys.exit(75)

    signal.signal(signal.SIGTERM, interrupted)
    number = record("tputrain", arguments)
    run = json.loads((CLOUD / "runs.json").read_text())[number]
    print(f"Run {number} is training.", flush=True)
    while run == "hang" or (run == "wait" and not (CLOUD / "release").exists()):
        time.sleep(0.05)
    code = int((CLOUD / "release").read_text()) if run == "wait" else run
    print("Error: A library's words, which end nothing.", file=sys.stderr)
    if code in (1, 2, 75):
        result = json.dumps({"error": "The trainer's own words."})
        Path(os.environ["TPUTRAIN_RESULT_FILE"]).write_text(result)
    sys.exit(code)


def sudo(*command):
    os.execvp(command[0], command)


def ssh(*arguments):
    env = json.loads((CLOUD / "vm-env.json").read_text())
    env |= {"HOME": str(CLOUD / "vms/mine"), "GCE_METADATA_HOST": env["GCE_METADATA_HOST"] + "/0"}
    os.execvpe("sh", ["sh", "-c", " ".join(arguments[arguments.index("--") + 1 :])], env)


def gcloud(*arguments):
    """Sends what the real one sends, in a twentieth of the time. Slow tests check that it does."""
    from http.client import HTTPConnection

    flags = dict((word[2:].split("=", 1) + [True])[:2] for word in arguments if word[:2] == "--")
    words = [word for word in arguments if word[:2] != "--"]
    if words == ["config", "list"]:
        project, zone = os.environ["CLOUDSDK_CORE_PROJECT"], os.environ["CLOUDSDK_COMPUTE_ZONE"]
        print(json.dumps({"core": {"project": project}, "compute": {"zone": zone}}))
        return
    group, verb, name = (words[2:] + [""])[:3]
    if verb == "ssh":
        ssh("--", flags["command"])
    kind = "nodes" if group == "tpu-vm" else "queuedResources"
    method, suffix, body = "GET", "", None
    if verb == "delete":
        method, suffix = "DELETE", f"/{name}?force={flags.get('force', False)}"
    if verb == "create":
        method, suffix = "POST", f"?{kind[:-1]}Id={name}"
        body = {
            "acceleratorType": flags["accelerator-type"],
            "runtimeVersion": flags.get("version") or flags["runtime-version"],
            "metadata": {"startup-script": Path("startup.sh").read_text()},
        }
        body = body if kind == "nodes" else {"tpu": {"nodeSpec": [{"node": body}]}}
    api = HTTPConnection(os.environ["CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU"].split("/")[2])
    path = f"/v2/projects/{flags['project']}/locations/{flags['zone']}/{kind}{suffix}"
    api.request(method, path, body and json.dumps(body))
    reply = json.load(api.getresponse())
    if error := reply.get("error"):
        sys.exit(f"ERROR: (gcloud) {error['status']}: {error['message']}")
    print(json.dumps(reply.get(kind, [])))


if __name__ == "__main__":
    globals()[Path(sys.argv[1]).name](*sys.argv[2:])
