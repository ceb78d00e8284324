"""Samples of unequal lengths are divided evenly, and documents are found across files."""

import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trainer.config.compose import compose
from trainer.data.batching import balance
from trainer.data.formats import registry
from trainer.data.text import corpus


@given(
    lengths=st.lists(st.integers(1, 300), min_size=1, max_size=40),
    ranks=st.integers(1, 5),
    tokens=st.integers(1, 900),
    samples=st.none() | st.integers(1, 6),
    as_rows=st.booleans(),
)
def test_a_plan_has_each_sample_once_within_its_limits(lengths, ranks, tokens, samples, as_rows):
    lengths = np.array(lengths)
    plan = balance.plan(lengths, ranks, balance.PassLimits(tokens, samples), None, as_rows)
    groups = [group for passes in plan for group in passes]
    assert len(plan) == ranks
    assert len({len(passes) for passes in plan}) == 1
    assert sorted(sample for group in groups for sample in group) == list(range(len(lengths)))
    for own in (lengths[group] for group in groups if group):
        assert len(own) <= (samples or len(own))
        assert (own.max() * len(own) if as_rows else own.sum()) <= max(tokens, lengths.max())


def test_ranks_get_nearly_equal_tokens_and_rows_little_padding():
    lengths = np.random.default_rng(0).lognormal(5, 0.8, 256).astype(int).clip(1, 2048)
    limits = balance.PassLimits(4096)
    flat = balance.plan(lengths, 8, limits, None, as_rows=False)
    loads = [sum(lengths[group].sum() for group in passes) for passes in flat]
    assert max(loads) < 1.02 * min(loads)
    rows = balance.plan(lengths, 8, limits, None, as_rows=True)
    padded = sum(lengths[group].max() * len(group) for passes in rows for group in passes if group)
    assert padded < 1.15 * lengths.sum()


def test_documents_begin_at_their_edges_in_a_window_over_several_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_grouped", lambda sources, _: [[one] for one in sources])
    for number, texts in enumerate([["ab", "cde"], ["f"], ["ghijklmnopq", "r", "st"]]):
        lines = (json.dumps({"text": text}) + "\n" for text in texts)
        (tmp_path / f"{number}.jsonl").write_text("".join(lines))
    data = [
        "data=jsonl",
        f"data.path={tmp_path}",
        "data.val_fraction=0",
        "data.mask_documents=true",
    ]
    train = registry.load(compose([*data, "model.context=12"])).train
    indices = np.arange(len(train))
    inputs, targets = (rows.numpy() for rows in train.batch(indices, 0, 0))
    assert bytes(inputs[train.document_starts(indices, 0)].tolist()) == b"acfgjrs"
    assert ((targets == -100) == (inputs == ord("\n"))).all()
