"""Unlike training programs. As a script, it prints a digest of the weights that each ends with."""

import contextlib
import hashlib
import importlib
import json

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

PROGRAMS = {}


def program(since="2.1", **compiled):
    """Registers a loss of a `Model`, floats of shape (4, 4) and four ids. Options are for `torch.compile`."""

    def register(loss):
        if torch.__version__ >= since:
            PROGRAMS[loss.__name__] = loss, compiled
        return loss

    return register


class Model(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.table, self.layer, self.loss = nn.Embedding(4, 4), nn.Linear(4, 4), loss

    def forward(self, x, ids):
        return self.loss(self, x, ids)


class Scripted(nn.Module):
    def forward(self, ids):
        return F.one_hot(ids, 4)


def operator(name):
    return getattr(importlib.import_module(f"torch._higher_order_ops.{name}"), name)


@program()
def speech(model, x, ids):
    log_probs = model.layer(model.table(ids) + F.dropout(x)).log_softmax(1)
    return F.ctc_loss(log_probs[:, None], ids[None, :2].clamp(min=1), (4,), (2,))


@program()
def policy(model, x, ids):
    choices = torch.distributions.Categorical(logits=model.layer(model.table(ids)))
    return (choices.log_prob(choices.sample()) * x.take_along_dim(ids[:, None], 1)[:, 0]).sum()


@program()
def scripted_and_mapped(model, x, ids):
    return (torch.vmap(model.layer)(model.table(ids)) * torch.jit.script(Scripted())(ids)).sum()


@program(backend="inductor")
def inductor(model, x, ids):
    hidden = model.layer(F.dropout(x)) + F.dropout(model.table(ids))
    return F.cross_entropy(F.dropout(hidden), ids) + (hidden.take_along_dim(ids[:, None], 1) * F.one_hot(ids, 4)).sum()


@program("2.5", backend="aot_eager", fullgraph=True, dynamic=True)
def recomputed(model, x, ids):
    hidden = checkpoint(lambda ids: model.layer(model.table(ids)).sin(), ids, use_reentrant=False)
    return (hidden.take_along_dim(ids[:, None], 1) * torch.unravel_index(ids, (2, 2))[1]).sum()


@program("2.5")
def cond(model, x, ids):
    def branch(x):
        return model.layer(x + model.table(ids))

    return torch.cond(x.sum() > 0, lambda x: branch(x).sin(), lambda x: branch(x).cos(), (x,)).sum()


@program("2.9")
def flex_attention(model, x, ids):
    def add_bias(score, row, head, query, key):
        return score + model.table.weight[query, key]

    q = x.repeat(1, 4)[None, None]
    attended = importlib.import_module("torch.nn.attention.flex_attention").flex_attention(q, q, q, add_bias)
    return model.layer(attended[..., :4]).square().sum()


@program("2.9")
def while_loop(model, x, ids):
    def step(n, x):
        return n + 1, model.layer(x + model.table(ids)).tanh()

    return operator("while_loop")(lambda n, x: n < 3, step, (torch.tensor(0), x))[1].sum()


@program("2.9")
def scan(model, x, ids):
    def step(state, row):
        state = model.layer(state + row + model.table(ids).sum(0)).tanh()
        return state, state.clone()

    return operator("scan")(step, torch.zeros(4), x)[1].sum()


@program("2.9")
def mapped(model, x, ids):
    return operator("map")(lambda row: model.layer(row + model.table(ids)).sin(), x).sum()


@program("2.9")
def associative_scan(model, x, ids):
    return operator("associative_scan")(torch.mul, model.layer(model.table(ids)), 0, combine_mode="generic").sum()


@program("2.9", backend="aot_eager", fullgraph=True)
def nested_region(model, x, ids):
    return REGION(model, REGION(model, x, ids), ids).sum()


if hasattr(torch.compiler, "nested_compile_region"):
    REGION = torch.compiler.nested_compile_region(lambda model, x, ids: model.layer(x + model.table(ids)).sin())


def train(name, guard=contextlib.nullcontext):
    torch.compiler.reset()
    torch.manual_seed(0)
    loss, compiled = PROGRAMS[name]
    model = Model(loss)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with guard(model):
        call = torch.compile(model, **compiled) if compiled else model
        for _ in range(2):
            optimizer.zero_grad()
            call(torch.randn(4, 4), torch.randperm(4)).backward()
            assert all(weight.grad.any() for weight in model.parameters()), name
            optimizer.step()
    return hashlib.sha256(nn.utils.parameters_to_vector(model.parameters()).detach().numpy().tobytes()).hexdigest()


if __name__ == "__main__":
    print(json.dumps({name: train(name) for name in PROGRAMS}))
