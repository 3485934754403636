import json

import pytest

from lmscale.errors import UserError
from lmscale.launch.launcher import launch
from lmscale.launch.settings import LaunchSettings
from lmscale.launch.tpu import Tpu
from lmscale.parallel.hardware import parse_target


def google(tpu, verb, *flags):
    """Acts on the one slice from outside the launcher."""
    names = [] if verb == "list" else tpu.resources
    place = ["--project=lab", "--zone=us-east5-a"]
    tpu.tool("gcloud", "compute", "tpus", "queued-resources", verb, *names, *flags, *place)


def states(tpu):
    return [resource["state"]["state"] for resource in tpu.resources.values()]


def test_the_request_names_the_slice_as_google_does(tpu):
    tpu.set(default_project="home-project", default_zone="us-west4-a")
    tpu.change_job(target=parse_target("v5e-16"))
    code, output = tpu.run(project=None, zone=None, capacity="spot", create_flags=("--network=lab",))
    assert (code, len(tpu.starts)) == (0, 4)
    assert "$19.20 an hour" in output
    assert "Cannot delete" not in output
    ((_, flags),) = tpu.events("created")
    expected = {"accelerator-type": "v5litepod-16", "runtime-version": "v2-alpha-tpuv5-lite", "spot": True}
    expected |= {"project": "home-project", "zone": "us-west4-a", "network": "lab"}
    assert flags.items() >= expected.items()
    assert "jax[tpu]" in (tpu.root / "installed").read_text().splitlines()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"workdir": "experiments/runs/sweep"}, "would be lost with the VM"),
        ({"workdir": "/mnt/sweep"}, "would be lost with the VM"),
        ({"workdir": "gs:/bucket/sweep"}, "would be lost with the VM"),
        ({"workdir": "gs://bucket/sweep[1]"}, "patterns"),
        ({"target": parse_target("h100-8")}, "needs a TPU target"),
    ],
)
def test_what_cannot_work_is_refused_even_in_a_dry_run(tpu, changes, words):
    tpu.change_job(**changes)
    with pytest.raises(UserError, match=words):
        launch("tpu", tpu.job, LaunchSettings(dry_run=True))


def test_a_missing_zone_or_bucket_is_found_before_the_question(tpu):
    assert "needs --zone" in tpu.run(zone=None)[1]
    tpu.change_job(workdir="gs://misspelt/sweep")
    code, output = tpu.run(yes=False)
    assert code == 2
    assert "gs://misspelt not found" in output


def test_preemption_saves_and_resumes_the_launched_code_on_a_new_slice(tpu):
    terminal = tpu.train(capacity="spot", max_crashes=0)
    launched = tpu.job.config_file.read_text()
    tpu.job.config_file.write_text("edited = True\n")
    google(tpu, "preempt", "--notice")
    tpu.until(lambda: tpu.count("training") == 4)
    tpu.set(finish="")
    assert (terminal.wait(), tpu.resources, len(tpu.events("created"))) == (0, {}, 2)
    assert "training, with 2 saves behind it" in terminal.output
    assert {(start["folder"] / "../code/configs/sweep.py").read_text() for start in tpu.starts} == {launched}


def test_preemption_without_notice_has_its_own_budget(tpu):
    terminal = tpu.train(max_preemptions=1, max_crashes=0)
    google(tpu, "preempt")
    tpu.until(lambda: tpu.count("training") == 4)
    google(tpu, "preempt")
    assert (terminal.wait(), tpu.resources) == (143, {})
    assert "--max_preemptions=1 is used up" in terminal.output


def test_preemption_while_nobody_is_attached_resumes_with_the_same_command(tpu):
    tpu.train().close()
    google(tpu, "preempt", "--notice")
    tpu.set(finish="")
    code, output = tpu.run()
    assert (code, tpu.resources) == (0, {})
    assert "with 2 saves" in output


def test_a_replacement_waits_for_quota(tpu):
    terminal = tpu.train()
    tpu.set(quota=0)
    google(tpu, "preempt")
    tpu.until(lambda: tpu.events("refused"))
    tpu.set(quota=1, finish="")
    assert (terminal.wait(), tpu.resources) == (0, {})


def test_stop_reaches_a_launcher_that_is_between_slices(tpu):
    terminal = tpu.train()
    tpu.set(quota=0)
    google(tpu, "preempt")
    tpu.until(lambda: tpu.events("refused"))
    assert tpu.run(stop=True)[0] == 0
    tpu.set(quota=1, finish="")
    assert (terminal.wait(), tpu.resources, len(tpu.events("created"))) == (143, {}, 1)


def test_a_slice_deletes_itself_and_its_ending_is_not_paid_for_twice(tpu):
    tpu.train().close()
    tpu.set(finish="")
    tpu.until(lambda: states(tpu) == ["SUSPENDING"])
    assert tpu.run(yes=False)[0] == 0
    assert (tpu.resources, len(tpu.events("created"))) == ({}, 1)


def test_a_request_that_fails_in_the_queue_is_explained_and_removed(tpu):
    tpu.set(provisioning_error="There is no more capacity in the zone")
    code, output = tpu.run(max_crashes=1)
    assert (code, tpu.resources, len(tpu.events("created"))) == (1, {}, 2)
    assert "no more capacity" in output


def test_a_request_whose_reply_is_lost_is_still_removed(tpu):
    tpu.set(lost_reply="", busy="")
    assert (tpu.run()[0], tpu.resources, len(tpu.events("deleted"))) == (2, {}, 1)


def test_cancelling_waits_until_google_allows_the_deletion(tpu):
    tpu.set(slow_provisioning="", job="train")
    terminal = tpu.launch()
    tpu.until(lambda: "PROVISIONING" in terminal.output)
    terminal.send()
    tpu.until(lambda: "Cannot delete yet" in terminal.output)
    tpu.set(slow_provisioning=None)
    assert (terminal.wait(), tpu.resources) == (130, {})


def test_giving_up_on_deletion_names_what_is_left_and_it_ends_itself(tpu):
    tpu.set(slow_provisioning="", job="train")
    terminal = tpu.launch()
    tpu.until(lambda: "PROVISIONING" in terminal.output)
    terminal.send()
    tpu.until(lambda: "Cannot delete yet" in terminal.output)
    terminal.send()
    assert terminal.wait() == 130
    assert f"queued-resources delete {next(iter(tpu.resources))} --force" in terminal.output
    tpu.set(slow_provisioning=None)
    google(tpu, "list")
    tpu.until(lambda: states(tpu) == ["SUSPENDING"])


def test_a_break_in_the_network_neither_ends_the_job_nor_cuts_its_save_short(tpu):
    terminal = tpu.train()
    tpu.set(offline="")
    tpu.until(lambda: "Lost touch" in terminal.output)
    terminal.send()
    tpu.until(lambda: "Stopping" in terminal.output)
    tpu.set(offline=None)
    assert (terminal.wait(), tpu.resources, tpu.count("saves")) == (130, {}, 2)


def test_a_launcher_that_stays_cut_off_leaves_the_job_running(tpu):
    terminal = tpu.train(timings={"OFFLINE_SECONDS": 0})
    tpu.set(offline="")
    assert (terminal.wait(), states(tpu)) == (1, ["ACTIVE"])
    assert "repeat the command to re-attach" in terminal.output


def test_a_slice_deleted_by_hand_is_not_bought_again(tpu):
    terminal = tpu.train(timings={"MISSING_SECONDS": 0})
    google(tpu, "delete", "--force")
    assert (terminal.wait(), tpu.resources, len(tpu.events("created"))) == (1, {}, 1)
    assert "not by this command" in terminal.output


def test_a_resource_without_our_label_is_never_touched(tpu):
    name = Tpu(tpu.job, tpu.settings, tpu.root).name(0)
    path = f"projects/lab/locations/us-east5-a/queuedResources/{name}"
    resource = {"name": path, "state": {"state": "ACTIVE"}, "groups": []}
    tpu.set(**{"resources.json": json.dumps({name: resource})})
    assert "is not ours" in tpu.run()[1]
    tpu.run(stop=True)
    assert states(tpu) == ["ACTIVE"]


def test_stop_finds_the_slice_whatever_zone_is_given(tpu):
    tpu.train().close()
    assert (tpu.run(stop=True, project=None, zone="europe-west4-b")[0], tpu.resources) == (0, {})


def test_a_slice_that_could_not_delete_itself_runs_only_if_attended(tpu):
    tpu.set(tpu_forbidden="")
    code, output = tpu.run()
    assert (code, tpu.resources, tpu.starts) == (2, {}, [])
    assert "roles/tpu.admin" in output
    assert (tpu.run(attended=True)[0], tpu.resources) == (0, {})


def test_workers_that_cannot_reach_the_bucket_are_not_bought_again(tpu):
    tpu.set(bucket_forbidden="")
    code, output = tpu.run(timings={"MUTE_SECONDS": 0.5})
    assert (code, tpu.resources, len(tpu.events("created"))) == (1, {}, 1)
    assert "Can its machines write to gs://bucket/sweep" in output


def test_a_job_that_hangs_is_killed(tpu):
    tpu.change_job(target=parse_target("v5e-8"))
    tpu.set(job="trap '' TERM; await_finish")
    code, output = tpu.run(silent_minutes=1 / 60, max_crashes=0, timings={"WORKER_GRACE_SECONDS": 0})
    assert (code, tpu.resources) == (1, {})
    assert "--silent_minutes" in output
