"""The rules hold over generated runs and policies. No file is involved."""

import math
from dataclasses import replace
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from ckpttool.model.errors import DamagedError, UnreadableError
from ckpttool.model.run import Entry, Run
from ckpttool.ops.prune.decision import Case, decide
from ckpttool.ops.prune.links import Link
from ckpttool.ops.prune.policy import Policy
from ckpttool.runs.evidence import Evidence
from ckpttool.runs.ranking import Objective
from ckpttool.runs.trainings import Training

RUN, NOW = Path("run"), 1_000_000
LOSS = Objective("loss", "min")
many = settings(max_examples=250)


@st.composite
def runs(draw):
    entries = []
    for index, step in enumerate(sorted(draw(st.lists(st.integers(0, 60), max_size=12, unique=True)))):
        status = draw(st.sampled_from(["complete"] * 4 + ["incomplete", "damaged"]))
        loss = draw(st.sampled_from([None, math.nan, 0.1, 0.2, 0.3]))
        failure = draw(st.sampled_from([DamagedError, UnreadableError])) if status == "damaged" else None
        entry = Entry(
            path=RUN / f"{index}.pt",
            run=RUN,
            kind=draw(st.sampled_from(["numbered"] * 8 + ["best", "last", "final", "unnumbered"])),
            series=draw(st.sampled_from("ab")),
            status=status,
            step=step,
            number=step,
            metrics={} if loss is None else {"loss": loss},
            files=(RUN / f"{index}.pt",),
            modified=NOW - draw(st.sampled_from([10, 5000, 5100, 90_000])),
            resumable=status == "complete" and draw(st.booleans()),
            has_weights=status == "complete" or draw(st.booleans()),
            error=failure and failure(None, "cause", "", ""),
        )
        entries.append(entry)
    some = st.lists(st.sampled_from([entry.path for entry in entries]), max_size=1) if entries else st.just([])
    return Run(RUN, tuple(entries), recorded_best=dict.fromkeys(draw(some), "loss"))


@st.composite
def policies(draw):
    keep_best = draw(st.integers(0, 2))
    return Policy(
        keep=draw(st.integers(0, 3) | (st.none() if keep_best else st.nothing())),
        keep_best=keep_best,
        drop_unscored=bool(keep_best) and draw(st.booleans()),
        keep_every=draw(st.none() | st.sampled_from([5, 20])),
        keep_within=draw(st.none() | st.just(200)),
        pin=draw(st.sampled_from([(), ("1*",)])),
        order=draw(st.sampled_from([None, "step"])),
        delete_broken=draw(st.booleans()),
    )


def kept(run, policy, level="recorded", **known):
    """Each series is one training."""
    by_series = {name: Training(name, Evidence(level, "", "so"), ()) for name in "ab"}
    trainings = {entry.path: by_series[entry.series] for entry in run.entries if entry.is_own}
    objectives = [LOSS] if policy.keep_best else []
    decision = decide(Case(run=run, trainings=trainings, policy=policy, objectives=objectives, now=NOW, **known))
    assert all(decision.reasons.values())
    assert decision.reasons.keys() <= {entry.path for entry in run.entries}
    return [entry for entry in run.entries if entry.path in decision.reasons]


def lines(run):
    return [[entry for entry in members if entry.status == "complete"] for members in run.series().values()]


@many
@given(runs(), policies())
def test_what_is_protected_stays(run, policy):
    links = [Link(RUN / "link", entry.path) for entry in run.entries[:1]]
    stays = kept(run, policy, links=links)
    for entry in run.entries:
        is_target = any(target == entry.path for _, target in links)
        if entry.kind != "numbered" or entry.path in run.recorded_best or is_target:
            assert entry in stays
        is_spared = entry.has_weights or entry.modified > NOW - 3600 or isinstance(entry.error, UnreadableError)
        if entry.status != "complete" and (is_spared or not policy.delete_broken):
            assert entry in stays
    for line in lines(run) if policy.keep != 0 else ():
        assert all(entry in stays for entry in [each for each in line if each.resumable][-1:])
        assert not line or any(entry in stays for entry in line)


@many
@given(runs(), policies())
def test_each_rule_keeps_what_it_says_in_each_series(run, policy):
    stays = kept(run, policy)
    for line in filter(None, lines(run)):
        wanted = line[::-1][: policy.keep or 0]
        scored = [entry for entry in line if not math.isnan(entry.metrics.get("loss", math.nan))]
        wanted += sorted(scored, key=lambda entry: (entry.metrics["loss"], entry.step))[: policy.keep_best]
        wanted += [e for e in line if policy.keep_best and not policy.drop_unscored and not e.metrics]
        wanted += [e for e in line if policy.keep_every and e.step % policy.keep_every == 0]
        wanted += [e for e in line if policy.keep_within and e.modified >= line[-1].modified - policy.keep_within]
        wanted += [e for e in line if policy.pin and e.name.startswith("1")]
        assert all(entry in stays for entry in wanted)


@many
@given(runs(), st.integers(1, 4))
def test_keep_keeps_nothing_more(run, count):
    plain = [
        replace(e, kind="numbered", series="a", status="complete", resumable=True, has_weights=True)
        for e in run.entries
    ]
    assert kept(Run(RUN, tuple(plain)), Policy(keep=count, order="step")) == plain[-count:]


@many
@given(runs(), policies())
def test_a_second_prune_by_step_deletes_no_whole_checkpoint(run, policy):
    policy = replace(policy, order="step", delete_broken=False)
    stays = kept(run, policy)
    assert kept(replace(run, entries=tuple(stays)), policy) == stays


@many
@given(runs())
def test_delete_all_leaves_only_strays_and_broken_ones(run):
    stays = kept(run, Policy(delete_all=True))
    assert stays == [entry for entry in run.entries if entry.kind == "unnumbered" or entry.status != "complete"]


@many
@given(runs(), policies() | st.just(Policy(delete_all=True, delete_broken=True)))
def test_nothing_goes_from_a_doubtful_training(run, policy):
    stays = kept(run, policy, "doubtful")
    assert all(entry in stays for entry in run.entries if entry.kind == "numbered")


@many
@given(runs(), policies(), st.sets(st.integers(0, 11)))
def test_a_ruined_save_fills_no_slot(run, policy, indices):
    ruined = {RUN / f"{index}.pt": "NaN" for index in indices}
    stays = kept(run, policy, ruined=ruined)
    for line in lines(run) if policy.keep != 0 else ():
        sound = [entry for entry in line if entry.path not in ruined]
        wanted = [*sound[-(policy.keep or 1) :], *[entry for entry in sound if entry.resumable][-1:]]
        assert all(entry in stays for entry in wanted or line)
