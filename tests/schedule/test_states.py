"""A convolution and a delta rule over forests of spans on several ranks, against a token at a time."""

import inspect
import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from odc.kernels.recurrent import Convolution, DeltaRule
from odc.schedule.routes import TokenSpan
from tests.schedule.test_exchange import exchange_on, forest
from tests.sharding.test_gradients import DEVICES

# A span's transition takes 24 KB and an inbox's slot 48, so some exchanges need several rounds.
HEADS, KEY, VALUE = 4, 32, 16
SIZES = [KEY, KEY, VALUE, 1, 1]
TAPS = (0.3, -0.5, 0.7, 1.0)
PLAIN_RULE = inspect.unwrap(torch_chunk_gated_delta_rule)


def inputs_of(rows):
    query, key, value, decay, rate = rows.unflatten(1, (HEADS, -1)).split(SIZES, 2)
    return query, F.normalize(key, dim=2), value, -0.05 * decay[..., 0].sigmoid(), rate[..., 0].sigmoid()


def token_by_token(spans, tokens):
    ends, outputs, rows = [], [], iter(tokens)
    for span in spans:
        path, state = ([], tokens.new_zeros(HEADS, KEY, VALUE)) if span.parent is None else ends[span.parent]
        for _ in range(span.length):
            path = [*path, next(rows)]
            mixed = sum(tap * row for tap, row in zip(TAPS[::-1], path[::-1], strict=False))
            query, key, value, decay, rate = (each[0] for each in inputs_of(mixed[None]))
            state = state * decay.exp()[:, None, None]
            error = value - torch.einsum("hk,hkv->hv", key, state)
            state = state + torch.einsum("h,hk,hv->hkv", rate, key, error)
            outputs.append(torch.einsum("hk,hkv->hv", query, state) / KEY**0.5)
        ends.append((path, state))
    return torch.stack(outputs)


def layer(meeting, rows, function=PLAIN_RULE):
    taps = rows.new_tensor(TAPS).repeat(rows.shape[1], 1)
    mixed = meeting.recur(Convolution(0, taps, None, silu=False), rows)
    return meeting.recur(DeltaRule(0, partial(function, chunk_size=4), False), *inputs_of(mixed))


def errors_on_forests(device):
    rank, errors, most_trades = dist.get_rank(), [], 0
    with exchange_on(device) as exchange:
        for seed in range(8):
            torch.manual_seed(seed)
            spans = forest(random.Random(seed), dist.get_world_size())
            if rank not in (members := {span.rank for span in spans}):
                continue
            mine = torch.tensor([span.rank == rank for span in spans for _ in range(span.length)])
            whole = torch.randn(len(mine), HEADS * sum(SIZES), device=device)
            part, weights = whole[mine].requires_grad_(), torch.randn(len(mine), HEADS, VALUE, device=device)
            (expected := token_by_token(spans, whole.requires_grad_())).backward(weights)
            with exchange.meeting(spans, sorted(members - {rank})) as meeting:
                (output := layer(meeting, part)).backward(weights[mine])
            most_trades = max(most_trades, meeting._trades)
            pairs = (output, expected[mine]), (part.grad, whole.grad[mine])
            errors += [((got - wanted).norm() / wanted.norm()).item() for got, wanted in pairs]
    return max(errors), most_trades


@pytest.mark.parametrize("device", DEVICES)
def test_outputs_and_gradients_equal_those_of_one_process(ranks, device):
    errors, trades = zip(*ranks(3, device).run(errors_on_forests, device), strict=True)
    assert 0 < max(errors) < 1e-5
    assert max(trades) > 4, "no exchange took several rounds"


def order_of_events():
    spans, events = (
        [TokenSpan(rank, 5, n - 1 if n else None) for n, rank in enumerate((0, 1, 2, 2, 1, 0))],
        mock.Mock(),
    )
    with exchange_on("cpu") as exchange, exchange.meeting(spans, exchange.group.peers) as meeting:
        events.span.side_effect, events.exchange.side_effect = (PLAIN_RULE, meeting.trade_in_rounds)
        meeting.trade_in_rounds = events.exchange
        layer(meeting, torch.randn(10, HEADS * sum(SIZES)), events.span)
    return [name for name, *_ in events.mock_calls]


def test_no_span_waits_for_the_state_before_it(ranks):
    """After the convolution's exchange, each rank probes its spans, exchanges once, and runs them."""
    assert ranks(3).run(order_of_events) == [["exchange", "span", "span"] * 2] * 3
