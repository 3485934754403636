"""What holds on Cloud TPU and on Slurm alike."""

import collections
import signal
import subprocess

import pytest

from lmscale import flags
from lmscale.errors import UserError
from lmscale.launch.settings import LaunchSettings

AWKWARD = 'it\'s "$(touch $CLUSTER/expanded)" `touch $CLUSTER/expanded`; %j é🦉 &|<>!{x,y}'


def test_a_job_runs_on_every_worker_and_leaves_nothing(cluster):
    cluster.change_job(config_argument="small,large", arguments=("--config.train.steps=4",))
    code, output = cluster.run("Yes\n", yes=False)
    assert (code, cluster.resources) == (0, {})
    assert output.index(f"1 x {cluster.job.target.name}") < output.index("Start? [y/N]")
    assert "slice 0 | trained" in output
    assert len(cluster.starts) == 2
    for start in cluster.starts:
        *python, config, workdir, steps, kind = start["arguments"]
        assert python == ["-P", "-m", "lmscale"]
        assert (workdir, steps) == (f"--workdir={cluster.job.workdir}", "--config.train.steps=4")
        assert kind == f"--cluster={cluster.kind}"
        path, argument = config.removeprefix("--config=").split(":")
        assert argument == "small,large"
        assert (start["folder"] / path).read_text() == cluster.job.config_file.read_text()


@pytest.mark.parametrize(
    ("answer", "code", "words"), [("\n", 1, "Nothing was created"), ("", 2, "add --yes")]
)
def test_nothing_is_created_or_copied_without_consent(cluster, answer, code, words):
    ended, output = cluster.run(answer, yes=False)
    assert (ended, cluster.events("created")) == (code, [])
    assert words in output
    assert not list(cluster.root.rglob(".launch"))


def test_a_dry_run_needs_no_tools_and_writes_nothing(cluster):
    cluster.environment["PATH"] = ""
    cluster.change_job(arguments=(f"--config.prompt={AWKWARD}\nEND\n",))
    code, output = cluster.run(dry_run=True, yes=False, project=None, zone=None, slices=2)
    assert code == 0
    assert output.count("queued-resources create" if cluster.kind == "tpu" else "\nsbatch ") == 2
    assert not list(cluster.root.rglob(".launch"))
    subprocess.run(["bash", "-n"], input=output.encode(), check=True)


def test_a_missing_tool_is_named(cluster):
    cluster.environment["PATH"] = ""
    code, output = cluster.run()
    assert code == 2
    assert "is not on PATH" in output


def test_the_users_text_reaches_the_job_unchanged(cluster):
    prompt = f"--config.prompt={AWKWARD} a\\b *\n#SBATCH --exclusive\n"
    cluster.change_job(workdir=cluster.job.workdir + AWKWARD, config_argument=AWKWARD, arguments=(prompt,))
    code, output = cluster.run(env=(f"NOTE={AWKWARD}",))
    assert (code, cluster.resources) == (0, {})
    assert "slice 0 | trained" in output
    start = cluster.starts[0]
    assert start["arguments"][3].endswith(f"sweep.py:{AWKWARD}")
    assert start["arguments"][4:6] == [f"--workdir={cluster.job.workdir}", prompt]
    assert start["note"] == AWKWARD
    assert not (cluster.root / "expanded").exists()


def test_a_mistake_that_one_worker_finds_is_shown_and_not_retried(cluster):
    cluster.set(job="[[ $WORKER == 0 ]] || { echo the cause; exit 2; }")
    code, output = cluster.run()
    assert (code, cluster.resources, len(cluster.starts)) == (2, {}, 2)
    assert "| the cause" in output


def test_crashes_are_retried_within_their_budget(cluster):
    cluster.set(job="exit 1")
    code, _ = cluster.run(max_crashes=1)
    assert (code, cluster.resources, len(cluster.starts)) == (1, {}, 4)


def test_slices_share_the_runs_and_one_failure_spares_the_rest(cluster):
    cluster.set(job="[[ $* == *--only=large ]] && exit 3; train")
    terminal = cluster.launch(slices=2)
    cluster.until(lambda: "slice 0 ended with code 3" in terminal.output)
    cluster.set(finish="")
    assert (terminal.wait(), cluster.resources) == (3, {})
    assert "slice 1 has finished" in terminal.output
    shares = collections.Counter(start["arguments"][-1] for start in cluster.starts)
    assert shares == {"--only=large": 2, "--only=medium,medium-decay,small": 2}


def test_a_refused_slice_takes_back_those_before_it(cluster):
    cluster.set(quota=1, busy="")
    code, output = cluster.run(slices=2)
    assert (code, cluster.resources, len(cluster.events("created"))) == (2, {}, 1)
    assert ("Ask for more quota" if cluster.kind == "tpu" else "QOSMaxSubmitJobPerUserLimit") in output


@pytest.mark.parametrize(
    ("cluster", "number"), [("tpu", signal.SIGINT), ("slurm", signal.SIGTERM)], indirect=["cluster"]
)
def test_cancelling_saves_and_deletes_and_the_same_command_resumes(cluster, number):
    terminal = cluster.train()
    terminal.send(number)
    assert (terminal.wait(), cluster.resources) == (128 + number, {})
    assert (cluster.count("saves"), len(cluster.starts)) == (2, 2)
    cluster.set(finish="")
    code, output = cluster.run()
    assert code == 0
    assert "training, with 2 saves behind it" in output


def test_cancelling_leaves_another_workdirs_job_alone(cluster):
    cluster.set(busy="")
    other = cluster.launch()
    cluster.until(lambda: "slice 0: " in other.output)
    before = cluster.resources
    cluster.change_job(workdir=cluster.job.workdir + "2")
    terminal = cluster.launch(slices=2)
    cluster.until(lambda: "slice 1: " in terminal.output)
    terminal.send()
    assert (terminal.wait(), cluster.resources) == (130, before)


def test_the_job_outlives_the_terminal_and_the_same_command_finds_it(cluster):
    cluster.train().close()
    cluster.change_job(arguments=("--config.train.steps=9",))
    code, output = cluster.run()
    assert code == 2
    assert "another command is running" in output
    cluster.change_job(arguments=())
    terminal = cluster.launch(yes=False)
    cluster.until(lambda: "| training" in terminal.output)
    cluster.set(finish="")
    assert (terminal.wait(), cluster.resources, len(cluster.starts)) == (0, {}, 2)


def test_status_and_stop_from_another_terminal(cluster):
    assert "Nothing has been launched" in cluster.run(status=True)[1]
    first = cluster.train()
    cluster.until(lambda: "| training" in first.output)
    code, output = cluster.run(status=True)
    assert code == 0
    assert ("ACTIVE" if cluster.kind == "tpu" else "RUNNING") in output
    assert "training" in output
    assert (cluster.run(stop=True)[0], cluster.count("saves")) == (0, 2)
    assert (first.wait(), cluster.resources, len(cluster.starts)) == (143, {}, 2)
    assert "exit code 143" in cluster.run(status=True)[1]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"slices": 0}, "--slices must be above 0"),
        ({"max_crashes": -1}, "0 or more"),
        ({"status": True, "stop": True}, "only one of"),
        ({"capacity": "cheap"}, "on-demand, spot or reserved"),
        ({"env": ("-i",)}, "NAME=VALUE"),
        ({"sbatch_flags": ("--mem 10G",)}, "written --NAME=VALUE"),
        ({"sbatch_flags": ("--exclusive", "-C h100")}, "written --NAME=VALUE"),
        ({"time": "4:00"}, "four minutes"),
        ({"time": "4h"}, "not a Slurm time"),
    ],
)
def test_bad_settings_are_refused(settings, words):
    with pytest.raises(UserError, match=words):
        LaunchSettings(**settings)


@pytest.mark.parametrize(
    ("name", "items"),
    [
        ("env", ("DEVICES=0,1", "XLA_FLAGS=--a=1 --b=2")),
        ("packages", ("jax>=0.11,<0.12", "etils[epath,etqdm]", "tensorflow")),
        ("create_flags", ("--data-disk=source=d,mode=read-only", "--internal-ips")),
        ("sbatch_flags", ("--exclude=node1,node2", "--mem=0")),
    ],
)
def test_a_comma_inside_an_item_does_not_end_it(name, items):
    assert getattr(flags.parse(["--launch=tpu", f"--{name}={','.join(items)}"]).launch, name) == items


@pytest.mark.parametrize("time", ["10", "10:00", "0:10:00", "1-0", "0-0:10", "0-0:10:00"])
def test_every_form_of_time_in_the_sbatch_manual_is_taken(time):
    assert LaunchSettings(time=time).time == time
