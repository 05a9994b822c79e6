"""The decoder and sampling."""

import pytest
import torch

from accel_trainer.tasks.lm.config import DecoderConfig
from accel_trainer.tasks.lm.generation.engine import Engine, Prompt
from accel_trainer.tasks.lm.generation.sampling import Sampling
from accel_trainer.tasks.lm.models.decoder import Decoder
from accel_trainer.tasks.lm.models.decoder_adapter import DecoderDecoding

VOCABULARY, CONTEXT = 11, 16


@pytest.fixture(params=[DecoderConfig(width=16), DecoderConfig(width=16, layers=2, local_layers=0, bigrams=0)])
def model(request):
    """With random weights throughout: the layers that start at zero would hide a leak."""
    torch.manual_seed(0)
    model = Decoder(request.param, VOCABULARY, CONTEXT).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model.requires_grad_(False)


def continued(model, prompt, sampling):
    return Engine(lambda _: DecoderDecoding(model, CONTEXT), VOCABULARY).generate([Prompt(prompt)], sampling)[0][0]


def test_no_position_sees_a_later_token_or_another_example(model):
    tokens = torch.randint(VOCABULARY, (2, CONTEXT))
    logits = model(tokens)["logits"]
    for position in range(CONTEXT):
        changed = tokens.clone()
        changed[0, position] = (changed[0, position] + 1) % VOCABULARY
        difference = (model(changed)["logits"] - logits).abs().amax(-1)
        assert not difference[0, :position].any() and not difference[1].any()
        assert difference[0, position:].all()


@pytest.mark.parametrize("pieces", [[1] * CONTEXT, [5, 1, 1, 9]])
def test_the_cache_gives_the_logits_of_a_whole_pass(model, pieces):
    tokens, cache = torch.randint(VOCABULARY, (2, CONTEXT)), {}
    cached = torch.cat([model(piece, cache=cache)["logits"] for piece in tokens.split(pieces, 1)], 1)
    torch.testing.assert_close(cached, model(tokens)["logits"], atol=1e-4, rtol=1e-4)


def test_greedy_generation_matches_whole_passes_and_feeds_one_token_at_a_time(model):
    tokens = [1, 2, 3]
    for _ in range(13):
        tokens.append(int(model(torch.tensor([tokens]))["logits"][0, -1].argmax()))
    fed = []
    model.register_forward_pre_hook(lambda module, inputs: fed.append(inputs[0].shape[1]))
    assert continued(model, [1, 2, 3], Sampling(13, temperature=0)) == tokens[3:]
    assert fed == [3] + [1] * 12
    assert continued(model, [1, 2, 3], Sampling(13, temperature=5, top_k=1)) == tokens[3:]


def test_sampling_follows_temperature_and_top_k(model):
    logits = model(torch.tensor([[4]]))["logits"][0, -1]
    best = logits.topk(3)
    draws = [continued(model, [4], Sampling(1, 2.0, 3, seed))[0] for seed in range(600)]
    assert set(draws) == set(best.indices.tolist())
    shares = [draws.count(token) / 600 for token in best.indices.tolist()]
    assert shares == pytest.approx((best.values / 2).softmax(0).tolist(), abs=0.06)


def test_prompt_and_output_may_be_longer_than_the_context(model):
    fed = []
    model.register_forward_pre_hook(lambda module, inputs: fed.append(inputs[0].shape[1]))
    assert len(continued(model, [1] * 40, Sampling(50))) == 50
    # The prompt's end fills the cache, which then begins again from its later half.
    assert fed[:11] == [CONTEXT, CONTEXT // 2, *[1] * (CONTEXT // 2), CONTEXT // 2]
