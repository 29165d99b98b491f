import numpy as np

from impasto.tensors.seeded import SeededTensor


def test_rows_are_those_of_the_whole_and_keep_activations_near_one():
    tensor, rows = SeededTensor("table.weight", (3000, 256)), np.array([0, 1023, 1024, 2999])
    whole = tensor.read()
    assert np.array_equal(tensor.read_rows(rows), whole[rows])
    assert 0.5 < np.linalg.norm(whole.astype(np.float32), axis=1).mean() < 1.1
    assert len(np.unique(whole, axis=0)) == len(whole)
