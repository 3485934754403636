import pytest

from lmscale.launch import reports


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ((0, 0), reports.FINISHED),
        ((3, 0), reports.SOME_RUN_FAILED),
        ((0,), reports.CRASHED),  # the other worker was never heard from
        ((), reports.CRASHED),
        ((0, 134), reports.CRASHED),
        ((134, 2), reports.USER_ERROR),
        ((143, 134), reports.TERMINATED),
        ((143, 124), reports.CRASHED),  # a hang must not draw on the large budget for pre-emptions
    ],
)
def test_two_workers_codes_make_one(codes, expected):
    assert reports.outcome({f"w{n}": code for n, code in enumerate(codes)}, workers=2) == expected


def test_each_line_is_read_once_and_whole(tmp_path):
    reader, text, lines = reports.LogReader(), "step 1\nloss é🦉\n".encode(), []
    for length in range(len(text) + 1):
        (tmp_path / "w0.log").write_bytes(text[:length])
        lines += reader.new_lines(tmp_path)
    assert lines == ["step 1", "loss é🦉"]


def test_the_reader_moves_to_the_worker_that_does_the_talking(tmp_path):
    reader = reports.LogReader()
    (tmp_path / "w0.log").write_text("starting\n")
    assert reader.new_lines(tmp_path) == ["starting"]
    (tmp_path / "w1.log").write_text("starting\nstep 1\nstep 2\n")
    assert reader.new_lines(tmp_path)[-2:] == ["step 1", "step 2"]
