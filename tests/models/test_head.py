import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from odc.kernels import head
from odc.kernels.fused.head import FusedHead
from odc.models import ModelSource, pack
from tests.models.helpers import CONFIGS, CPU, assert_near, materialize, samples_of

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Shapes(TorchDispatchMode):
    """Records the shape of every tensor that an operator returns."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.seen |= {each.shape for each in tree_leaves(result) if torch.is_tensor(each)}
        return result


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rows", [1, 8, 21])
def test_chunks_equal_the_plain_computation(monkeypatch, device, rows):
    monkeypatch.setattr(head, "CHUNK_ROWS", 8)
    torch.manual_seed(0)
    inputs = [torch.randn(n, 16, device=device, requires_grad=True) for n in (rows, 37)]
    targets, grad_output = torch.randint(37, (rows,), device=device), torch.randn(rows, device=device)
    ours = head.Head(inputs[1]).log_probs(inputs[0], targets)
    plain = -torch.nn.functional.cross_entropy(inputs[0] @ inputs[1].T, targets, reduction="none")
    assert ours._base is None, "FSDP2's backward hook is lost if a view is changed in place"
    assert_near(ours, plain)
    for pair in zip(*(torch.autograd.grad(each, inputs, grad_output) for each in (ours, plain)), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("device", DEVICES)
def test_the_weight_gradient_is_summed_in_fp32(monkeypatch, device):
    monkeypatch.setattr(head, "CHUNK_ROWS", 1)
    # With two equally likely tokens, a row adds half of its hidden state: 256, then 64 times 1.
    hidden = torch.tensor([[512.0]] + [[2.0]] * 64, dtype=torch.bfloat16, device=device).repeat(1, 8)
    weight = torch.zeros(2, 8, dtype=torch.bfloat16, device=device, requires_grad=True)
    log_probs = head.Head(weight).log_probs(hidden, torch.zeros(65, dtype=torch.int64, device=device))
    assert log_probs.dtype == torch.float32
    log_probs.sum().backward()
    assert weight.grad.tolist() == [[320] * 8, [-320] * 8]


def test_no_more_than_a_chunk_of_logits_is_made_and_none_is_kept(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_ROWS", 50)
    vocab, width = 1009, 32
    model = materialize(ModelSource(CONFIGS["llama"] | {"vocab_size": vocab}, None))
    batch, saved = pack(samples_of(200, 100, trained=1), CPU), set()
    keep = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.add(x.shape) or x, lambda x: x)
    with Shapes() as shapes, keep:
        model(batch).sum().backward()
    assert max(shape.numel() for shape in shapes.seen) == 50 * vocab
    assert {shape for shape in saved if vocab in shape} == {(vocab, width)}


def test_untrained_tokens_get_no_logits():
    model = materialize(ModelSource(CONFIGS["llama"] | {"vocab_size": 1009}, None))
    batch = pack(samples_of(200, trained=0.05), CPU)
    with Shapes() as shapes:
        model(batch).sum().backward()
    assert {shape[0] for shape in shapes.seen if shape[-1:] == (1009,)} - {32} == {len(batch.rows)}


@pytest.mark.parametrize("cap", [None, 2.0])
def test_bias_scale_cap_and_temperature_match_autograd(monkeypatch, cap):
    monkeypatch.setattr(head, "CHUNK_ROWS", 4)
    inputs = hidden, weight, bias = [
        torch.randn(shape, requires_grad=True) for shape in [(9, 5), (7, 5), (7,)]
    ]
    targets, grad_output = torch.randint(7, (9,)), torch.randn(9)
    logits = 0.7 * (hidden @ weight.T + bias)
    logits = (logits if cap is None else cap * (logits / cap).tanh()) / 0.6
    plain = -torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    ours = head.Head(weight, bias, 0.7, cap).at_temperature(0.6).log_probs(hidden, targets)
    assert_near(ours, plain)
    for pair in zip(*(torch.autograd.grad(each, inputs, grad_output) for each in (ours, plain)), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("may_overwrite", [False, True])
def test_the_fused_head_overwrites_its_rows_only_if_it_may(may_overwrite):
    hidden, weight = torch.randn(9, 8, requires_grad=True), torch.randn(11, 8, requires_grad=True)
    rows, targets = hidden.clone(), torch.arange(9)
    ours = FusedHead(weight, may_overwrite=may_overwrite, equal_weights=True).log_probs(rows, targets)
    plain = head.Head(weight).log_probs(hidden, targets)
    found, wanted = (torch.autograd.grad(each.sum(), [hidden, weight]) for each in (ours, plain))
    for pair in zip((rows, *found), (wanted[0] if may_overwrite else hidden, *wanted), strict=True):
        assert_near(*pair)
