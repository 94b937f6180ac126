"""Encodes a bare matrix in each format."""

from dataclasses import replace

import torch

import hfquant

RECIPES = {
    "int8": {"method": "int8"},
    "int8-static": {"method": "int8-static", "options": {"dynamic_above": 1e9, "clipping": "none"}},
    "int4": {"method": "int4"},
    "pq": {"method": "pq", "options": {"block": 2, "centroids": 64}},
    "pq-additive": {"method": "pq", "options": {"block": 2, "additive": True}},
    "pq-plain": {"method": "pq", "options": {"block": 2, "centroids": 61, "plain": True}},
    "trellis": {"method": "trellis"},
    "row-int8": {"method": "row-int8"},
    "fp8": {"method": "fp8"},
    "int4-uniform": {"method": "int4-uniform", "options": {"group": 32}},
}


def encode(name, weight, x=None, **options):
    """`weight` in the format `name`, calibrated on `x` if given. Unlike a plan, it takes any size."""
    from hfquant.formats import Matrix
    from hfquant.layers.find import find_weights
    from hfquant.loader.float_weights import FloatWeights
    from hfquant.methods.base import Job
    from hfquant.pipeline.in_memory import calibrator
    from hfquant.recipes.execute import encode
    from hfquant.recipes.plan import Plan
    from hfquant.targets.recipes import load_recipe

    model = torch.nn.Sequential(torch.nn.Linear(*reversed(weight.shape), bias=False))
    model[0].weight.data = weight
    recipe = load_recipe(RECIPES[name] | {"options": RECIPES[name].get("options", {}) | options})
    float_weights = FloatWeights.in_memory(model)
    (found,), _ = find_weights(model, float_weights.groups)
    job = Job(
        found, hfquant.recipes.schema.build_method(recipe.method, recipe.options), float_weights.tensors[found.name]
    )
    if x is None and job.method.observes == "hessian":
        job = replace(job, method=job.method.model_copy(update={"feedback": False}))
    job = job if x is None else replace(job, method=job.method.with_data(found))
    data = torch.randn(64, weight.shape[1], generator=torch.Generator().manual_seed(0)) if x is None else x
    ((job, parts),) = encode(Plan(float_weights, recipe, [job], {}), calibrator(model, data), None)[1]
    return Matrix(job.encoding.format, *weight.shape, parts)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
