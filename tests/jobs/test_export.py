import pathlib

import lmscale
from lmscale import cli
from tests.tiny_models import hub_folder


def test_each_model_gets_its_own_default_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    models = [hub_folder(tmp_path / parent / "tiny", seed) for seed, parent in enumerate("ab")]
    for model in [*models, models[0]]:
        assert cli.execute([f"--config=export.py:{model}"]) == 0
    first, second, again = capsys.readouterr().out.split()
    assert first == again != second
    for model, folder in zip(models, (first, second), strict=True):
        assert lmscale.load(folder).weights.fingerprint == lmscale.load(model).weights.fingerprint


def test_a_folder_with_other_files_is_refused(tmp_path, capsys):
    model = hub_folder(tmp_path / "tiny")
    (tmp_path / "config.json").write_text("mine")
    assert cli.execute([f"--config=export.py:{model}", f"--workdir={tmp_path}"]) == 2
    assert "overwrites nothing" in capsys.readouterr().err
    assert (tmp_path / "config.json").read_text() == "mine"
    assert set(tmp_path.iterdir()) == {pathlib.Path(model), tmp_path / "config.json"}
