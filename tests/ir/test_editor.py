import jax.numpy as jnp
import numpy as np
from jax import lax

from ppl._src.ir.editor import Editor
from ppl._src.ir.flatten import Builder
from ppl._src.ir.stage import program_of


def named(editor, name):
    return next(equation for equation in editor.equations if equation.primitive.name == name)


def test_a_replacement_drops_what_only_the_old_definition_read():
    editor = Editor(program_of(lambda x, y: jnp.exp(jnp.sin(x)) + jnp.cos(y), 1.0, 1.0)[0])
    editor.apply(editor.rewrite(named(editor, "exp"), lambda c: 2 * c, named(editor, "cos").outvars))
    assert "sin" not in {equation.primitive.name for equation in editor.equations}
    np.testing.assert_allclose(editor.program(0.3, 0.5), [3 * np.cos(0.5)])


def test_one_output_of_several_is_redefined():
    editor = Editor(program_of(lambda x: lax.top_k(x, 1), np.zeros(3))[0])
    builder, top = Builder(), named(editor, "top_k")
    (least,) = builder.call(lambda x: x.min(keepdims=True), top.invars, top.source_info)
    editor.apply(editor.define(builder, {top.outvars[0]: least}))
    np.testing.assert_array_equal(editor.program(np.array([2.0, 5.0, 1.0])), [[1], [1]])


def test_private_steps_stop_at_a_shared_value():
    editor = Editor(program_of(lambda x: (jnp.exp(jnp.sin(jnp.cos(x))), jnp.cos(x)), 1.0)[0])
    assert [e.primitive.name for e in editor.private([named(editor, "exp")], bool)] == ["sin", "exp"]
