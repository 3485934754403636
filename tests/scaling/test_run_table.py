import pytest
from etils import epath

from lmscale.errors import UserError
from lmscale.scaling import run_table
from lmscale.scaling.run_table import Columns


@pytest.fixture
def read(tmp_path):
    def read(text, where=(), drop_highest=0, name="runs.csv", **columns):
        (tmp_path / name).write_bytes(text.encode())
        return run_table.read(epath.Path(tmp_path / name), Columns(**columns), where, drop_highest)

    return read


def numbers(table):
    return [value for row in table.rows for value in (row.params, row.tokens, row.flops, row.loss)]


@pytest.mark.parametrize(
    "text",
    [
        "params,tokens,loss\n125e6,2.5e9,3.25\n1.3e9,26e9,2.75\n",
        "params,flops,loss\n125e6,1.875e18,3.25\n1.3e9,2.028e20,2.75\n",
        "\ufeffMy runs;;\r\n\r\nParams;TOKENS;Loss \r\n"
        "125.000.000;2,5E+09;3,25\r\n;;\r\n1.300.000.000;2,6E+10;2,75",
        'loss,tokens,params\n3.25,"2,500,000,000","125,000,000"\n2.75,"26,000,000,000","1,300,000,000"\n',
        "run,params,tokens,loss\na,125e6,2.5e9,3.25\nb,1.3e9,26e9,2.75\nTotal,1425e6,28.5e9,6\n",
        "params\ttokens\tloss\n125M\t2.5B\t3.25\n1.3 b\t0.026T\t2.75\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, text):
    assert numbers(read(text)) == pytest.approx([125e6, 2.5e9, 1.875e18, 3.25, 1.3e9, 26e9, 2.028e20, 2.75])


def test_headers_are_mapped_and_the_counting_is_recorded(read):
    table = read("Model Size,C,val\n1e6,6e15,3\n", params="Model Size", flops="C", loss="val")
    assert numbers(table) == [1e6, 1e9, 6e15, 3]
    assert "Model Size" in table.parameter_count
    assert "FLOPs / (6 × parameters)" in table.flop_count


def test_runs_without_a_loss_outliers_and_many_epochs_are_left_out_by_name(read):
    rows = "a,1e6,1e9,1e9,NaN\nb,1e6,1e9,1e9,\nc,1e6,8e9,1e9,3\nd,1e6,4e9,1e9,3\ne,2e6,1e9,1e9,9\n"
    table = read("name,params,tokens,unique_tokens,loss\n" + rows, drop_highest=1)
    assert [row.name for row in table.rows] == ["d"]
    assert [name for name, _ in table.left_out] == ["a", "b", "c", "e"]


SWEPT = "params,tokens,loss,lr,seed,minutes\n" + "".join(
    f"{n}e6,1e9,3,{lr},{seed},{n + lr + seed / 2}\n" for n in (1, 2) for lr in (0.1, 0.2) for seed in (0, 1)
)


def test_a_swept_column_separates_runs_but_seeds_and_measurements_do_not(read):
    assert {tuple(row.group.items()) for row in read(SWEPT).rows} == {(("lr", "0.1"),), (("lr", "0.2"),)}
    assert not any(row.group for row in read(SWEPT, ignore=("lr",)).rows)
    assert len(read(SWEPT, where=("LR=0.2", "seed=1")).rows) == 2


def test_data_sets_are_separated_even_if_they_share_no_size(read):
    table = read("params,tokens,loss,Dataset\n1e6,1e9,3,c4\n2e6,1e9,2,code\n")
    assert [row.group for row in table.rows] == [{"Dataset": "c4"}, {"Dataset": "code"}]


def test_a_column_that_changes_with_size_is_pooled_and_named(read):
    table = read("params,tokens,loss,lr\n1e6,1e9,3,.2\n1e6,2e9,3,.2\n2e6,1e9,3,.1\n2e6,2e9,3,.1\n")
    assert not any(row.group for row in table.rows)
    assert "pooled although they differ in lr" in table.notes[0]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "has no runs"),
        ("params,tokens,loss\n", {}, "has no runs"),
        ("N,D,loss\n1e6,1e9,3\n", {}, "columns.params"),
        ("params,loss\n1e6,3\n", {}, "tokens or flops"),
        ("params,tokens,loss\n1e6,1e9,3\n", {"flops": "compute"}, "columns.flops names the column 'compute'"),
        ("params,tokens,loss\n1e6,1e9,3\n1e6,many,3\n", {}, "line 3, column 'tokens'"),
        ("params,tokens,loss\n1e6,1e9,-3\n", {}, "above 0"),
        ("params,tokens,loss\n1.3,26,3\n", {}, "not billions"),
        ("params,tokens,flops,loss\n1e9,2e10,1.4,3\n", {}, "PF-days"),
        ("params,tokens,loss\n1e6,1e9,nan\n", {}, "no run left"),
        ("params,tokens,loss\n1e6,1e9,3\n", {"drop_highest": 5}, "no run left"),
        ("params,tokens,loss\n1e6,1e9,3\n", {"where": ("loss=4",)}, "no row with loss=4"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(read, text, options, message):
    with pytest.raises(UserError, match=message):
        read(text, **options)


def test_a_log_of_every_step_is_refused(read):
    with pytest.raises(UserError, match="over 5,000 different runs"):
        read("params,tokens,loss\n" + "".join(f"1e6,{step}e4,3\n" for step in range(1, 5002)))


def test_columns_that_differ_only_in_case_are_kept_apart(read):
    assert numbers(read("N,D,loss,n,d\n1e6,1e9,3,120,512\n", params="N", tokens="D"))[:2] == [1e6, 1e9]


def test_a_setting_is_one_however_its_number_is_written(read):
    text = "params;tokens;loss;lr\n1e6;1e9;3;0.001\n2e6;1e9;2;1e-3\n3e6;1e9;2;0,001\n1e6;1e9;4;0.01\n"
    assert [row.group["lr"] for row in read(text, group=("lr",)).rows] == ["0.001"] * 3 + ["0.01"]
    assert len(read(text, where=("lr=1e-3",)).rows) == 3


def test_corpora_whose_names_look_like_one_number_stay_apart(read):
    text = "params,tokens,loss,dataset\n1e6,1e9,3,2023.1\n2e6,1e9,2,2023.10\n"
    assert [row.group["dataset"] for row in read(text).rows] == ["2023.1", "2023.10"]
    assert len(read(text, where=("dataset=2023.1",)).rows) == 1


def test_a_field_that_the_first_record_lacks_still_separates_runs(read):
    text = (
        '{"params": 1e6, "tokens": 1e9, "loss": 3}\n{"params": 1e6, "Tokens": 1e9, "loss": 2, "data": "code"}'
    )
    assert [row.group for row in read(text, name="runs.jsonl").rows] == [{"data": ""}, {"data": "code"}]


def test_a_thousands_point_does_not_shrink_a_model(read):
    with pytest.raises(UserError, match=r"line 2, column 'params': 125\.000 is no whole count"):
        read("params;tokens;loss\n125.000;2.500.000;3,5\n")
