import numpy as np

from lmscale.models.heads import states_at


def test_a_place_outside_the_row_has_a_state_of_zeros():
    states = np.arange(1.0, 13).reshape(2, 3, 2)
    taken = states_at(states, np.array([[[2, -1]], [[3, 0]]]))
    assert taken.tolist() == [[[[5, 6], [0, 0]]], [[[0, 0], [7, 8]]]]
