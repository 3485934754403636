import csv
import json
import math

# The real program, from the shipped code. It is told of no cluster, so JAX looks for none.
REAL_JOB = r"""
flags=()
for flag; do
  [[ $flag == --cluster=* ]] || flags+=("${flag/gs:\/\//$CLUSTER/buckets/}")
done
"$REAL_PYTHON" -P -c 'import lmscale; print("running", lmscale.__file__)'
exec "$REAL_PYTHON" "${flags[@]}"
"""


def test_the_command_line_trains_a_model_on_a_stand_in_slice(tpu):
    tpu.set(job=REAL_JOB)
    tpu.environment["JAX_PLATFORMS"] = "cpu"
    terminal = tpu.terminal(
        *("--config=gpt3_family.py:tiny", "--config.train.steps=4", "--workdir=gs://bucket/sweep"),
        *("--launch=tpu", "--target=v5e-1", "--project=lab", "--zone=us-east5-a"),
        *("--config.eval.tasks=", "--config.train.validation_tokens=2048"),
        answer="y\n",
    )
    assert (terminal.wait(), tpu.resources) == (0, {})
    assert f"running {tpu.starts[0]['folder'].parent}/code/lmscale/__init__.py" in terminal.output
    workdir = tpu.root / "buckets/bucket/sweep"
    assert json.loads((workdir / "tiny/metrics.jsonl").read_text().splitlines()[-1])["step"] == 4
    rows = csv.DictReader((workdir / "results.csv").read_text().splitlines())
    (loss,) = (float(row["value"]) for row in rows if row["metric"] == "val_loss")
    assert math.isfinite(loss)
    assert (workdir / "report.html").exists()
