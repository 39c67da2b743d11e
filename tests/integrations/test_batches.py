import pytest
import torch

from odc.integrations.batches import Batch, CannotDeal

X = -100


def batch_of(labels, mask=None, positions=None):
    ids = torch.arange(len(labels) * len(labels[0])).view(len(labels), -1)
    return Batch.of_rows(ids, *(each and torch.tensor(each) for each in (labels, mask, positions)))


def test_padding_on_either_side_is_left_out_and_put_back():
    batch = batch_of([[X, X, 2, 3], [X, X, X, X], [8, 9, X, X]], [[0, 1, 1, 1], [0, 0, 0, 0], [1, 1, 0, 0]])
    assert [batch.tokens(sample)[0].tolist() for sample in (0, 1)] == [[1, 2, 3], [8, 9]]
    padded = batch.pad([1, 0], {"ids": torch.tensor([8, 9, 1, 2, 3])}, torch.device("cpu"))["ids"]
    assert padded.tolist() == [[0, 1, 2, 3], [0, 0, 0, 0], [8, 9, 0, 0]]


def test_a_sample_begins_wherever_positions_restart():
    assert batch_of([[0, 1, X, X, 4]], positions=[[0, 1, 0, 0, 1]]).lengths.tolist() == [2, 1, 2]


@pytest.mark.parametrize(
    ("labels", "mask", "positions", "message"),
    [
        ([[0, 1, 2]], [[1, 1, 0]], None, "trains padding"),
        ([[X, 1, 2]], [[0, 1, 1]], None, "first token"),
        ([[0, 1, 2]], None, [[0, 1, 0]], "first token"),
        ([[0, X, X]], [[1, 0, 1]], None, "more than mark padding"),
        ([[0, X, X]], [[1, 1, 2]], None, "more than mark padding"),
        ([[0, 1, 2]], None, [[0, 1, 5]], "position_ids"),
        ([[0, 1, X]], [[1, 1, 1]], [[0, 1, 0]], "position_ids"),
        ([[0, 1]], [[[[1, 0], [1, 1]]]], None, "one shape"),
    ],
)
def test_rows_that_are_not_plain_samples_are_not_taken_apart(labels, mask, positions, message):
    with pytest.raises(CannotDeal, match=message):
        batch_of(labels, mask, positions)
