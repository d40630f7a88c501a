"""In a `scan` that pads its outputs once a flag has fallen, the rest of the step may read the padded value.

From then on, nothing that is returned depends on it. So the draw has one reader, and the state follows from
the sample.
"""

from __future__ import annotations

from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.flags import assuming, root_flag
from ppl._src.density.model import Model
from ppl._src.density.rows import keeps_rows_apart
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.loops import Loop
from ppl._src.ir.primitives import is_key
from ppl._src.ir.program import Circuit, Program
from ppl._src.ir.rewriting import Offer


def _source(body: Model, var: Var) -> Var:
    """The variable before the steps that lose nothing of it, and add nothing."""
    while step := body.graph.producer.get(var):
        is_move = step.primitive.name in ("broadcast_in_dim", "reshape", "squeeze")
        if not (is_move or body.is_copy(step)) or step.invars[0].aval.size != var.aval.size:
            break
        var = step.invars[0]
    return var


def _no_longer_matters(model: Model, scan: JaxprEqn, loop: Loop, flag: Var, fallen: bool, value: Var) -> bool:
    done = loop.with_body(assuming(loop.body, {flag: fallen}))
    place = loop.body.inputs.index(flag) - loop.num_consts
    if Model(done.body).value_of(done.body.outputs[place]) != fallen:
        return False
    moved = done.body.descendants([value])
    for _ in loop.carries:
        moved = done.body.descendants([value, *(old for old, new in done.successors.items() if new in moved)])
    is_spoilt = lambda inner: inner in moved or done.successors.get(inner) in moved
    return not any(
        model.readers[outer] and is_spoilt(inner) for outer, inner in zip(scan.outvars, done.body.outputs)
    )


def read_as_padded(model: Model, scan: JaxprEqn) -> Offer:
    if not any(var.aval.dtype == bool for var in scan.outvars if not is_key(var.aval)):
        return None
    loop = model.loop(scan)
    body = Model(loop.body, [inner for inner, outer in loop.outer.items() if outer in model.varying])
    for choice in (e for e in loop.body.equations if e.primitive.name == "select_n" and len(e.invars) == 3):
        flag, is_true = root_flag(body, body.graph.origin(choice.invars[0], ("broadcast_in_dim", "reshape")))
        if flag not in loop.successors or not any(
            _source(body, var) is choice.outvars[0] for var in loop.stacks.values()
        ):
            continue
        for case in (0, 1):
            value, lanes = _source(body, choice.invars[1 + case]), flag.aval.shape
            chain = [choice, *body.graph.ancestry([choice.invars[1 + case]], [value])]
            others = [step for step in body.readers[value] if step not in chain]
            is_aligned = value.aval.shape[: len(lanes)] == lanes == choice.outvars[0].aval.shape[: len(lanes)]
            if not others or value not in body.varying or value in loop.successors or not is_aligned:
                continue
            if not body.downstream([value]).keys().isdisjoint([choice.invars[0], choice.invars[2 - case]]):
                continue
            states = [
                var
                for var in loop.successors
                if not is_key(var.aval)
                and not loop.needs([var]).isdisjoint(loop.needs([value]) | {flag})
                and loop.successors[var] in body.downstream([value, flag])
            ]
            if _no_longer_matters(model, scan, loop, flag, bool(case) != is_true, value) and keeps_rows_apart(
                body, [value, *states], lanes
            ):
                return _replaced(model, scan, loop, chain, value)
    return None


def _replaced(model: Model, scan: JaxprEqn, loop: Loop, chain: list[JaxprEqn], value: Var) -> Replacement:
    builder, (choice, *_), aval = Builder(), chain, value.aval
    back = lambda x: lax.convert_element_type(x.reshape(aval.shape), aval.dtype)
    made = builder.program((), builder.call(back, choice.outvars, choice.source_info))
    swapped = lambda variables: [made.outputs[0] if var is value else var for var in variables]
    steps = [e if e in chain else e.replace(invars=swapped(e.invars)) for e in loop.body.equations]
    circuit = Circuit(
        loop.body.inputs,
        (*steps, *made.equations),
        tuple(swapped(loop.body.outputs)),
        loop.body.constants | made.constants,
    )
    ordered = tuple(Graph(circuit).ancestry(circuit.outputs))
    builder = Builder()
    loop.with_body(Program(circuit.inputs, ordered, circuit.outputs, circuit.constants)).emit(
        builder, model.used(scan)
    )
    return Replacement.of(builder)
