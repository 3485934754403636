import pytest
from etils import epath

from lmscale.errors import UserError
from lmscale.jobs.configuring.config_file import load_config
from lmscale.jobs.configuring.request import Request
from lmscale.jobs.configuring.sweep import expand
from lmscale.jobs.configuring.vocabulary import planned_model
from lmscale.jobs.plan import machine_of, tokens_to_train
from lmscale.jobs.pretrain import plan_for
from lmscale.parallel.hardware import parse_target
from lmscale.scaling.accounting import count_params

POD = machine_of(parse_target("v5p-128"))


def points_of(config, source="builtin", **overrides):
    overrides = {name.replace("__", "."): value for name, value in overrides.items()}
    overrides |= {"data.source": source} if source else {}
    return expand(Request(load_config(config).values, epath.Path(), overrides))


@pytest.mark.parametrize(
    ("config", "params"),
    [
        ("gpt3_family.py:small,medium,large,xl", [125_226_240, 355_871_744, 760_300_032, 1_315_723_264]),
        (
            "gpt3_family.py:2.7B,6.7b,13b,175b",
            [2_651_553_280, 6_658_404_352, 12_853_386_240, 174_604_259_328],
        ),
        ("gpt2_family.py:small,medium,large,xl", [124_439_808, 354_823_168, 774_030_080, 1_557_611_200]),
        ("gpt1.py", [116_534_784]),
        ("megatron.py:8.3b,17b", [pytest.approx(8.3e9, rel=0.01), pytest.approx(17.2e9, rel=0.01)]),
    ],
)
def test_families_have_the_published_sizes_and_a_modern_form(config, params):
    assert [
        count_params(planned_model(point.settings.model, point.settings.data)).total
        for point in points_of(config)
    ] == params
    for point in points_of(config, recipe="modern"):
        plan = plan_for(point.settings, machine_of(parse_target("h200-256")))
        assert (plan.model.positions, plan.model.window, point.settings.optimizer.name) == (
            "rotary",
            None,
            "muon",
        )
        assert plan.flash_obstacle is None or point.size == "17b"  # whose heads of 152 are too wide for cuDNN


def test_gpt3_follows_the_papers_schedule():
    (point,) = points_of("gpt3_family.py:small")
    schedule = plan_for(point.settings, POD).schedule
    assert (schedule.phases[0].rows * 2048, schedule.phases[-1].rows * 2048) == (32768, 2**19)
    assert schedule.tokens_after(schedule.steps - schedule.phases[-1].steps) == pytest.approx(4e9, rel=1e-3)
    assert (schedule.warmup_tokens, schedule.tokens) == pytest.approx((375e6, 300e9), rel=1e-5)
    steps_after_the_decay = round(40e9 / 2**19)
    assert schedule.rate(schedule.steps - steps_after_the_decay + 2) == 0.1
    assert schedule.rate(schedule.steps - steps_after_the_decay - 1000) > 0.1
    assert [point.settings.model.window_of(layer) for layer in range(3)] == [None, 256, None]


def test_shortening_a_run_shortens_its_phases():
    (point,) = points_of("gpt3_family.py:small", train__tokens="3e9")
    assert plan_for(point.settings, POD).schedule.warmup_tokens == pytest.approx(3.75e6, rel=1e-3)
    (point,) = points_of("gpt3_family.py:small", train__steps="7")
    assert plan_for(point.settings, POD).schedule.steps == 7


def test_a_trial_keeps_the_real_model():
    (trial,), (full,) = points_of("gpt3_family.py:small", source=None), points_of("gpt3_family.py:small")
    assert trial.settings.model == full.settings.model
    assert (
        plan_for(trial.settings, POD).schedule.tokens
        < 1e5
        < 1e11
        < plan_for(full.settings, POD).schedule.tokens
    )


def test_new_tasks_do_not_inherit_the_limit_of_the_old():
    assert points_of("quickstart.py")[0].settings.eval.limit
    assert points_of("quickstart.py", eval__tasks="lambada")[0].settings.eval.limit is None


def test_the_command_line_outranks_the_recipe():
    (point,) = points_of(
        "gpt2_family.py:tiny", recipe="modern", model__norm="layer", train__warmup_fraction="0.5"
    )
    assert (point.settings.model.norm, point.settings.model.qk_norm) == ("layer", True)
    assert plan_for(point.settings, POD).schedule.rate(1) < 0.01


def test_the_width_of_a_head_outranks_the_papers_count():
    points = points_of("gpt3_family.py:small", sweep__model__head_width="32,128")
    assert [point.settings.model.num_heads for point in points] == [24, 6]


def test_another_override_does_not_undo_a_swept_value():
    points = points_of("gpt1.py", sweep__data__cased="False,True", data__tokenizer="wordpiece")
    assert [point.settings.data.cased for point in points] == [False, True]


def test_a_setting_need_only_affect_some_runs():
    points = points_of("gpt1.py", sweep__train__schedule="cosine,wsd", train__cooldown_fraction="0.5")
    assert [point.settings.train.cooldown_fraction for point in points] == [0.5, 0.5]


def test_a_runs_own_value_stays_its_own_when_the_command_line_repeats_it():
    (point,) = expand(Request({"runs": [{"name": "a", "seed": 1}]}, epath.Path(), {"seed": "1"}))
    assert "seed" in point.own


def test_a_sweep_is_every_combination():
    points = points_of("gpt2_family.py:small,medium", sweep__seed="0,1", sweep__train__tokens="1e9,25e8")
    assert {(p.size, p.settings.seed, p.settings.train.tokens) for p in points} == {
        (size, seed, tokens)
        for size in ("small", "medium")
        for seed in (0, 1)
        for tokens in (10**9, 25 * 10**8)
    }
    assert points[-1].name == "medium-seed=1-tokens=2.5e9"


def test_swept_text_cannot_leave_the_workdir():
    points = points_of("gpt1.py:tiny", source=None, sweep__data__source="../../a/b,../../a_b")
    assert len({point.name for point in points}) == 2
    assert not any("/" in point.name for point in points)


def test_six_budgets_on_one_trunk_cost_under_half():
    budgets = ",".join(f"{n}e9" for n in range(1, 7))
    points = points_of(
        "gpt2_family.py:small", recipe="modern", train__schedule="wsd", sweep__train__tokens=budgets
    )
    tokens = tokens_to_train(points, {point.name: plan_for(point.settings, POD) for point in points})
    assert sum(tokens.values()) == pytest.approx(0.8 * 6e9 + 0.2 * 21e9, rel=1e-3)


def test_isoflop_spends_each_budget_on_sizes_around_chinchillas():
    points = points_of("isoflop.py:1e19,1e21")
    for budget in (1e19, 1e21):
        plans = [plan_for(point.settings, POD) for point in points if point.settings.train.flops == budget]
        assert [plan.flops for plan in plans] == pytest.approx([budget] * 5, rel=1e-3)
        ratios = [plan.schedule.tokens / count_params(plan.model).total for plan in plans]
        assert ratios == sorted(set(ratios), reverse=True)
        assert 10 < ratios[2] < 40


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        ("gpt3_family.py:smal", {}, "no size 'smal'"),
        ("gpt3_family.py:small,small", {}, "the run small twice"),
        ("gpt1.py", {"train__step": "5"}, "Did you mean train.steps"),
        ("gpt1.py", {"train__steps": "1.5"}, "must be a whole number"),
        ("gpt1.py", {"optimizer__learning_rate": "nan"}, "must be a number"),
        ("gpt1.py", {"seed": "1,2"}, "write --config.sweep.seed=1,2"),
        ("gpt1.py", {"train__tokens": "1e6", "sweep__train__steps": "1,2"}, "only one of train.steps"),
        ("gpt1.py", {"train__warmup_fraction": "0.5", "sweep__train__warmup_steps": "1,2"}, "no effect"),
        ("gpt1.py", {"sweep__train__cooldown_fraction": "0.1,0.2"}, "set train.schedule to wsd"),
        ("gpt1.py", {"sweep__optimizer__momentum": "0.8,0.9"}, "set optimizer.name to muon"),
        ("gpt1.py:tiny", {"sweep__data__vocab_size": "512,1024"}, "data.vocab_size would have no effect"),
        ("bert_family.py", {"data__phrases": "mined"}, "set objective.masking.units to phrase"),
        ("gpt1.py", {"seed": "1", "sweep__seed": "1,2"}, "both set and swept"),
        ("gpt1.py", {"sweep__seed": ",".join(map(str, range(1001)))}, "the limit is 1,000"),
        ("isoflop.py:1e10", {}, "Raise the budget"),
        ("isoflop.py:1e19", {"train__steps": "5"}, "isoflop.budgets decides"),
    ],
)
def test_mistakes_are_named(config, overrides, message):
    with pytest.raises(UserError, match=message):
        points_of(config, **overrides)
