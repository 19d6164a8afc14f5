"""fastai's AWD-LSTM, whose every forward puts a dropped-out copy in the place of a weight."""

from unittest import mock

import torch
from switched import assert_trains_as_under_ddp, on_two_ranks, switched
from training_cases import assert_same, rank

ROWS, BATCH, VOCABULARY = 16, 2, 12


def train(alone=False, thaws_midway=False):
    import fastai.distributed  # noqa: F401  It adds distrib_ctx.
    from fastai.text import all as fa

    class EqualMasks(fa.Callback):
        """So that one process drops the weights that each rank does."""

        def before_batch(self):
            torch.manual_seed(self.iter)

    class Thaw(fa.Callback):
        def after_epoch(self):
            self.learn.unfreeze()

    tokens = torch.randint(VOCABULARY, (ROWS, 6), generator=torch.Generator().manual_seed(1))
    if alone:  # Each rank reads one half of the rows.
        tokens = tokens.view(2, -1, BATCH, 6).transpose(0, 1).reshape(ROWS, 6)
    rows = [(row[:-1], row[1:]) for row in tokens]
    loaders = [fa.TfmdDL(rows, bs=BATCH * (1 + alone), num_workers=0) for _ in range(2)]
    dropouts = {"weight_p": 0.5, "embed_p": 0.1, "input_p": 0, "hidden_p": 0, "output_p": 0}
    config = {**fa.awd_lstm_lm_config, "emb_sz": 8, "n_hid": 12, "n_layers": 2, **dropouts}
    torch.manual_seed(0 if alone else rank())
    model = fa.get_language_model(fa.AWD_LSTM, VOCABULARY, config)
    learner = fa.LMLearner(
        fa.DataLoaders(*loaders, device="cpu"),
        model,
        loss_func=fa.CrossEntropyLossFlat(),
        opt_func=fa.partial(fa.SGD, mom=0.9),
        splitter=fa.awd_lstm_lm_split,
        cbs=EqualMasks(),
    )
    raw = model[0].rnns[0].weight_hh_l0_raw

    def fit(epochs, *callbacks):
        if alone:
            return learner.fit(epochs, 0.5, cbs=callbacks)
        # fastai moves the rows' indices to CUDA, whatever the device.
        with mock.patch("torch.Tensor.cuda", lambda self: self), learner.distrib_ctx(cpu=True):
            learner.fit(epochs, 0.5, cbs=callbacks)

    learner.freeze()
    assert not raw.requires_grad
    with learner.no_bar(), learner.no_logging():
        if thaws_midway:
            fit(2, Thaw())
        else:
            fit(1)
            learner.unfreeze()
            fit(1)
    assert raw.requires_grad
    return model


@on_two_ranks
def test_frozen_and_then_unfrozen_it_trains_as_under_ddp_and_in_one_process():
    assert_trains_as_under_ddp(train)
    with switched():
        assert_same(train(), train(alone=True))


@on_two_ranks
def test_unfrozen_within_a_fit_it_trains_as_in_one_process_where_ddp_does_not():
    expected = train(alone=True, thaws_midway=True)
    with switched():
        assert_same(train(thaws_midway=True), expected)
    theirs = train(thaws_midway=True)
    assert not torch.allclose(*(m[0].rnns[0].weight_hh_l0_raw for m in (theirs, expected)))
