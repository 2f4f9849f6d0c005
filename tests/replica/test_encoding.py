import numpy as np

from miniserve.replica.encoding import encode


def test_an_iterator_is_whole_although_a_later_value_needs_the_slow_encoder():
    value = {"pairs": zip("ab", [1, 2], strict=True), "counts": {np.int64(3): 2**70}}
    assert encode(value)[1] == b'{"pairs":[["a",1],["b",2]],"counts":{"3":%d}}' % 2**70
