import pytest

from lmscale.errors import UserError
from lmscale.launch.launcher import launch
from lmscale.launch.settings import LaunchSettings
from lmscale.parallel.hardware import parse_target


def reach_time_limit(slurm):
    """What sbatch's --signal=TERM@... does: the tasks get the signal, and the batch script does not."""
    slurm.tool("scancel", "--signal=TERM", *slurm.resources)


def test_the_request_has_one_task_for_each_gpu(slurm):
    slurm.change_job(target=parse_target("a100-4"))
    # As from an interactive job, in a shell that has defaults for Slurm's commands.
    slurm.environment |= {"SLURM_JOB_ID": "7", "SLURM_CPU_BIND": "mask_cpu:0x3", "SQUEUE_PARTITION": "debug"}
    extra = ("--constraint=a100", "--job-name=mine")
    slurm.environment["JAX_PLATFORMS"] = "cpu"
    slurm.set(job='echo "on $JAX_PLATFORMS"')
    code, output = slurm.run(gpus_per_node=2, partition="gpu", account="lab", time="1-0", sbatch_flags=extra)
    assert (code, len(slurm.starts)) == (0, 4) and "on cuda" in output
    ((name, flags),) = slurm.events("created")
    expected = {"nodes": "2", "ntasks-per-node": "2", "gres": "gpu:2", "time": "1-0", "signal": "TERM@180"}
    assert flags.items() >= (expected | {"partition": "gpu", "account": "lab", "constraint": "a100"}).items()
    assert name.startswith("lmscale-")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"workdir": "/tmp/sweep"}, "one node's own disk"),
        ({"workdir": "/dev/shm/sweep"}, "one node's own disk"),
        ({"local_inputs": ("/tmp/corpus.txt",)}, "corpus.txt is on one node's own disk"),
        ({"workdir": "/shared/12:30"}, "has a colon"),
        ({"workdir": "/shared/a\\b"}, "or a backslash"),
        ({"target": parse_target("v5e-8")}, "needs a GPU target"),
        ({"target": parse_target("h100-6")}, "does not fill nodes"),
    ],
)
def test_what_cannot_work_is_refused_even_in_a_dry_run(slurm, changes, words):
    slurm.change_job(**{"workdir": "/shared/sweep"} | changes)
    with pytest.raises(UserError, match=words):
        launch("slurm", slurm.job, LaunchSettings(dry_run=True, gpus_per_node=4))


def test_the_job_requeues_itself_at_the_time_limit_with_nobody_attached(slurm):
    slurm.train(max_crashes=0).close()
    reach_time_limit(slurm)
    slurm.until(lambda: slurm.events("requeued"))
    slurm.set(finish="")
    code, output = slurm.run(yes=False)
    assert (code, slurm.resources, len(slurm.events("created"))) == (0, {}, 1)
    assert "training, with 2 saves behind it" in output


def test_preemption_resumes_the_launched_code(slurm):
    terminal = slurm.train()
    launched = slurm.job.config_file.read_text()
    slurm.job.config_file.write_text("edited = True\n")
    slurm.tool("scontrol", "requeue", *slurm.resources)
    slurm.until(lambda: slurm.count("training") == 4)
    slurm.set(finish="")
    assert (terminal.wait(), slurm.resources, len(slurm.events("requeued"))) == (0, {}, 1)
    configs = {start["arguments"][3].removeprefix("--config=") for start in slurm.starts}
    assert [(slurm.home / path).read_text() for path in configs] == [launched]


def test_requeueing_has_a_budget(slurm):
    terminal = slurm.train(max_preemptions=0)
    reach_time_limit(slurm)
    assert (terminal.wait(), slurm.resources, slurm.events("requeued")) == (143, {}, [])


def test_a_job_cancelled_by_hand_stays_cancelled(slurm):
    terminal = slurm.train(timings={"MISSING_SECONDS": 0})
    slurm.tool("scancel", *slurm.resources)
    assert (terminal.wait(), slurm.resources, slurm.events("requeued")) == (1, {}, [])
    assert "not by this command" in terminal.output
