import numpy as np

from impasto.tensors.quantised import QuantisedTensor
from impasto.tensors.stored import ArrayTensor, formats_of


def test_only_kept_formats_with_whole_blocks_in_each_row_are_listed():
    def tensor(block_type, *shape):
        return QuantisedTensor(ArrayTensor(np.zeros(shape, np.float16)), block_type)

    tensors = {
        "matrix": tensor("q8_0", 4, 64),
        "filters": tensor("q4_0", 4, 32, 3, 3),
        "not kept": tensor("q5_1", 4, 64),
        "ragged": tensor("q8_0", 32, 48),
        "vector": tensor("q8_0", 64),
        "floats": ArrayTensor(np.zeros((4, 64), np.float16)),
    }
    assert formats_of(tensors, ("q8_0", "q4_0")) == {"matrix": "q8_0", "filters": "q4_0"}
    assert formats_of(tensors, ()) == {}
