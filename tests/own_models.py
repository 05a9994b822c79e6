"""Models as users write them."""

import torch.nn.functional as F
from torch import nn


class Bigram(nn.Module):
    """Takes the next tokens as labels, as nanoGPT does."""

    def __init__(self, vocab_size):
        super().__init__()
        self.table = nn.Embedding(vocab_size, vocab_size)
        nn.init.zeros_(self.table.weight)

    def forward(self, input_ids, labels):
        logits = self.table(input_ids)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


class ShiftingBigram(Bigram):
    """Shifts the labels itself, as transformers' models do, and gives no logits."""

    def forward(self, tokens, wanted):
        return {"loss": F.cross_entropy(self.table(tokens)[:, :-1].flatten(0, 1), wanted[:, 1:].flatten())}


def gpt2(vocab_size, context):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_positions": context, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(vocab_size=vocab_size, bos_token_id=0, eos_token_id=0, **sizes))


def needy(depth):
    return nn.Linear(depth, depth)


class LinearForecaster(nn.Module):
    def __init__(self, input_length, horizon):
        super().__init__()
        self.layer = nn.Linear(input_length, horizon)

    def forward(self, inputs):
        return self.layer(inputs[..., 0].mT).mT


class Strided(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.levels = nn.ModuleList(nn.Conv2d(3, outputs, stride, stride) for stride in (8, 16, 32))

    def forward(self, images):
        return [level(images) for level in self.levels]


def detector(outputs):
    return Strided(outputs)
