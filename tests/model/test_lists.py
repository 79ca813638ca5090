"""Lists of integers as arrays."""

from autoreorder.model.lists import Lists
from autoreorder.model.vectors import integers

EDGES = Lists.of([(), (0,), (1, 0), ()])


def test_lists_are_taken_changed_and_turned_around():
    assert EDGES.taken(integers([2, 0, 2])).tuples == [(1, 0), (), (1, 0)]
    assert EDGES.with_lists({1: (), 3: (2, 1)}).tuples == [(), (), (1, 0), (2, 1)]
    assert EDGES.with_lists({1: (0,)}) is EDGES
    assert EDGES.transposed.tuples == [(1, 2), (2,), (), ()]
    assert EDGES.most(integers([7, 5]), default=-1).tolist() == [-1, 7, 7, -1]


def test_pairs_keep_their_order_unless_they_are_to_be_distinct():
    owners, values = integers([2, 0, 2, 2]), integers([5, 1, 3, 5])
    assert Lists.of_pairs(owners, values, 4).tuples == [(1,), (), (5, 3, 5), ()]
    assert Lists.of_distinct(owners, values, 4).tuples == [(1,), (), (3, 5), ()]
