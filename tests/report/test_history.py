from lmscale.report.history import History


def test_points_are_the_lines_in_which_both_values_are_numbers():
    lines = [
        {"step": 1, "flops": 10**25, "loss": 3.0},
        {"step": 2, "flops": 2e25, "loss": None, "scores": [{"task": "a"}]},
        {"step": 3, "loss": 1.0},
    ]
    history = History.of(lines)
    assert history.points("flops", "loss").tolist() == [[1e25, 3.0]]
    assert history.points("step", "loss").tolist() == [[1, 3], [3, 1]]
    assert not len(history.points("step", "reward"))
    assert history.scored == lines[1:2]
