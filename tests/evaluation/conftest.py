import pytest

from tests.evaluation import written_rows


@pytest.fixture(scope="session")
def written_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    written_rows.write_all(folder)
    return folder


@pytest.fixture
def data_dir_of(request):
    """A task's data folder: real rows if there are any, else invented ones."""
    return lambda task: str(
        request.getfixturevalue("written_data" if task in written_rows.TASKS else "shared_data")
    )
