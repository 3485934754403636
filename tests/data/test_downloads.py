# ruff: noqa: F811
import huggingface_hub
import pytest

from lmscale.data.downloads import DownloadError, Repository
from tests.hub_server import hub  # noqa: F401

CONTENT = {"train/0.txt": b"one\ntwo\n", "train/1.txt": b"three\nfour\n"}
POSTS = Repository("owner/posts", "dataset")


def downloaded():
    folder = POSTS.download(["train/*"])
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("train/*")}


def test_a_broken_download_is_tried_again_or_refused_and_then_finished(hub):
    hub.publish("datasets/owner/posts", CONTENT)
    hub.cut = {"train/0.txt": 2, "train/1.txt": 99}
    with pytest.raises(DownloadError, match="repeat the command"):
        downloaded()
    hub.down = True
    with pytest.raises(DownloadError, match="the hub does not answer"):
        downloaded()
    hub.down, hub.cut, hub.sent = False, {}, []
    assert (downloaded(), hub.sent) == (CONTENT, ["train/1.txt"])


def test_a_cached_file_that_has_lost_its_end_is_never_read(hub):
    hub.publish("datasets/owner/posts", CONTENT)
    (POSTS.download(["train/*"]) / "train/1.txt").write_bytes(b"three\n")
    hub.set_offline(True)
    with pytest.raises(DownloadError, match="HF_HUB_OFFLINE is set"):
        downloaded()
    hub.set_offline(False)
    assert downloaded() == CONTENT


def test_the_part_that_another_program_cached_is_not_taken_for_the_whole(hub):
    hub.publish("datasets/owner/posts", CONTENT)
    huggingface_hub.hf_hub_download("owner/posts", "train/0.txt", repo_type="dataset")
    hub.down = True
    with pytest.raises(DownloadError, match=r"not known to hold all of train/\*"):
        downloaded()
    assert (POSTS.download(["train/0.txt"]) / "train/0.txt").exists()


def test_each_refusal_names_its_cause(hub):
    hub.publish("owner/model", CONTENT)
    hub.gated.add("owner/model")
    for repository, message in {
        Repository("owner/model"): "it is gated",
        Repository("owner/model", revision="v2"): "no revision v2",
        Repository("owner/typo"): "no such model",
        Repository("./a/b/c"): "not the form of a hub name",
    }.items():
        with pytest.raises(DownloadError, match=message):
            repository.download(["*"])
