"""The engine with a cell type of its user's own, and with `InverseAndILDJ`."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ppl
from tests.inversion.oracles import assert_close


@dataclasses.dataclass(frozen=True)
class Metres:
    """The power of length in a quantity's unit."""

    power: float | None = None

    @classmethod
    def unknown(cls, aval):
        return cls()

    @classmethod
    def new(cls, value):
        return cls(0)

    def top(self):
        return self.power is not None

    def join(self, other):
        if self.top() and other.top() and self != other:
            raise ValueError("the units disagree")
        return self if self.top() else other


def same_unit(equation, inputs, outputs):
    known = next((cell for cell in (*inputs, *outputs) if cell.top()), None)
    return [known] * len(inputs), [known]


def product(equation, inputs, outputs):
    a, b, y = (cell.power for cell in (*inputs, *outputs))
    if [a, b, y].count(None) != 1:
        return None
    a, b = (y - b if a is None else a), (y - a if b is None else b)
    return [Metres(a), Metres(b)], [Metres(a + b)]


RULES = {lax.add_p: same_unit, "neg": same_unit, "mul": product}


def units(f, inputs, outputs, rules=RULES):
    closed, _ = ppl.stage(f)(*[1.0] * len(inputs))
    constants = [Metres.new(value) for value in closed.consts]
    cells = ppl.propagate(
        Metres, rules, closed, constants, list(map(Metres, inputs)), list(map(Metres, outputs))
    )
    return [cells[var].power for var in (*closed.jaxpr.invars, *closed.jaxpr.outvars)]


def test_knowledge_flows_both_ways_and_through_calls():
    f = lambda a, b, c: jax.jit(lambda: 2 * a * b)() + -c
    assert isinstance(Metres(), ppl.Cell)
    assert units(f, [1, None, None], [3]) == [1, 2, 3, 3]
    assert units(f, [None, 2, 3], [None]) == [1, 2, 3, 3]
    assert units(f, [None, None, 3], [None]) == [None, None, 3, 3]
    with pytest.raises(ValueError, match="units disagree"):
        units(f, [1, 1, 3], [None])


def test_an_equation_without_a_rule_is_skipped():
    assert units(lambda a, b: jnp.sin(a), [0, None], [None]) == [0, None, None]


def test_a_jaxpr_with_literals():
    jaxpr = jax.make_jaxpr(lambda x: (2.0 * x, 1.0))(1.0)
    cells = ppl.propagate(Metres, RULES, jaxpr.jaxpr, [], [Metres()], [Metres(2), Metres()])
    assert cells[jaxpr.jaxpr.invars[0]] == Metres(2)


def test_every_variable_has_a_cell():
    jaxpr = jax.make_jaxpr(lambda x, unused: jnp.sin(x))(1.0, 1.0).jaxpr
    cells = ppl.propagate(Metres, {}, jaxpr, [], [Metres(), None], [Metres()])
    assert [cells[var] for var in (*jaxpr.invars, *jaxpr.outvars)] == [Metres()] * 3


def test_each_equation_is_visited_a_few_times():
    visits = collections.Counter()

    def counted(equation, inputs, outputs):
        visits[equation] += 1
        return same_unit(equation, inputs, outputs)

    def chain(x):
        for _ in range(2000):
            x = lax.neg(x)
        return x

    assert units(chain, [None], [1], counted) == [1, 1]
    assert len(visits) == 2000 and max(visits.values()) <= 4


def test_bad_input():
    with pytest.raises(ValueError, match="Expected 1 outcells for this jaxpr, but got 2"):
        units(jnp.negative, [1], [1, 1])
    with pytest.raises(TypeError, match="Expected a jaxpr"):
        ppl.propagate(Metres, RULES, ppl.stage(jnp.sin)(1.0), [], [Metres()], [Metres()])
    with pytest.raises(ValueError, match="rule for `neg`"):
        units(jnp.negative, [1], [None], lambda equation, inputs, outputs: (inputs, []))


def test_the_inversion_lattice():
    Cell, values = ppl.InverseAndILDJ, np.array([1.0, 2.0, 3.0])
    bottom = Cell.unknown(jax.typeof(values))
    left = Cell.new(values, known=[True, False, False], ildj=0.5)
    right = Cell.new(-values, known=[False, True, True], ildj=values)
    assert isinstance(bottom, ppl.Cell)
    assert not bottom.top() and not left.top() and Cell.new(values).top()
    assert left.join(bottom) is left and bottom.join(left) is left and left.join(left) is left
    assert_close([bottom.ildj, left.ildj], [np.zeros(3), np.array([0.5, 0, 0])])
    for joined in (left.join(right), right.join(left)):
        assert joined.top() and joined.join(left) is joined
        assert_close((joined.value, joined.ildj), (np.array([1, -2, -3]), np.array([0.5, 2, 3])))
    with pytest.raises(ValueError, match="shapes"):
        left.join(Cell.new(1.0))


def test_rules_of_ones_own_on_the_inversion_lattice():
    Cell = ppl.InverseAndILDJ

    def undo_exp(equation, inputs, outputs):
        (y,) = outputs
        return ([Cell.new(jnp.log(y.value), ildj=y.ildj - jnp.log(y.value))], [None]) if y.top() else None

    closed, _ = ppl.stage(lambda x: jnp.exp(jnp.exp(x)))(1.0)
    (x,) = closed.jaxpr.invars
    cell = ppl.propagate(
        Cell, {"exp": undo_exp}, closed, [], [Cell.unknown(x.aval)], [Cell.new(9.0, ildj=0.0)]
    )[x]
    assert_close((cell.value, cell.ildj), (np.log(np.log(9)), -np.log(9 * np.log(9))))
