"""Lightning's precisions, and how close each can come to float64."""

from tests.support.trainers import fp16_plugin

PRECISIONS = {
    "32-true": 1e-5,
    "64-true": 1e-9,
    "16-mixed": 3e-3,
    "16-true": 5e-3,
    "bf16-mixed": 2e-2,
    "bf16-true": 2e-2,
}


def precision_options(precision):
    return {"plugins": [fp16_plugin(init_scale=256.0)]} if precision == "16-mixed" else {"precision": precision}
