"""Where each public name comes from. These load together, since the modules register rules and laws."""

# ruff: noqa: F401
from ppl._src.density.explain import explain
from ppl._src.density.export.to_tfp import as_bijector, as_distribution
from ppl._src.density.label_probabilities import label_probabilities
from ppl._src.density.log_cdf import log_cdf, log_survival, quantile
from ppl._src.density.log_prob import log_prob
from ppl._src.density.sampled import sample_and_log_prob
from ppl._src.density.truncation import truncate
from ppl._src.engine.cell import Cell
from ppl._src.engine.propagate import propagate
from ppl._src.errors import DataWarning, NoDensityError, NonInvertibleError
from ppl._src.inference.flat import flat
from ppl._src.inversion.api import forward_and_fldj, ildj, inverse, inverse_and_ildj
from ppl._src.inversion.cell import InverseAndILDJ
from ppl._src.inversion.custom import custom_inverse
from ppl._src.inversion.register import register_binary, register_elementwise
from ppl._src.inversion.registry import ildj_registry
from ppl._src.inversion.vouching import contractive, invertible, monotone
from ppl._src.ir.stage import stage
from ppl._src.laws.objects.bijector import bijector
from ppl._src.laws.objects.registry import register_distribution
from ppl._src.model.effects import make_effect_handler
from ppl._src.model.graph import graph
from ppl._src.model.harvest import call_and_reap, harvest, plant, reap
from ppl._src.model.joint import joint_log_prob, trace_log_prob
from ppl._src.model.noncentre import noncentre
from ppl._src.model.programs import block, conditional, graph_replace, intervene, joint_sample, trace
from ppl._src.model.random_variable import random_variable, rv
from ppl._src.model.sites import factor, plate, site
from ppl._src.model.tagging import nest, sow, sow_cond, tie_in
from ppl._src.model.unzip import unzip, variable
from ppl._src.samplers.cumprod import cumprod
from ppl._src.samplers.shapes import promote_shapes
