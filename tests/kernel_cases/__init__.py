"""Nodes for our kernels, each with its result from plain NumPy. Every path is held to these."""

import numpy as np

from kernel_cases.arithmetic import arithmetic_cases
from kernel_cases.convolutions import (
    block_cases,
    channel_table_cases,
    dense_cases,
    depthwise_cases,
    depthwise_window_cases,
    float_depthwise_cases,
    float_pixel_cases,
    float_step_cases,
    frame_cases,
    grouped_cases,
    low_bit_cases,
    matmul_cases,
    narrow_cases,
    odd_convolution_cases,
    residual_cases,
    wide_weight_cases,
    word_block_cases,
    word_cases,
)
from kernel_cases.dynamic import (
    dynamic_code_cases,
    dynamic_convolution_cases,
    dynamic_product_cases,
)
from kernel_cases.formulas import formula_cases, pad_cases, reduction_cases
from kernel_cases.pointwise import (
    activation_cases,
    feature_cases,
    pact_cases,
    quantize_cases,
    table_cases,
)
from kernel_cases.resampling import layout_cases, mean_cases, pooling_cases
from kernel_cases.transformers import plain_block_cases

POINTWISE = (activation_cases, pact_cases, table_cases, arithmetic_cases, quantize_cases)
DENSE = (dense_cases, odd_convolution_cases, wide_weight_cases, residual_cases, matmul_cases)
_STAGES = (channel_table_cases, float_pixel_cases, float_step_cases, word_cases)
_SHAPES = (depthwise_cases, grouped_cases, frame_cases, plain_block_cases)
DYNAMIC = (dynamic_convolution_cases, dynamic_product_cases, dynamic_code_cases)
ON_CUDA = (*POINTWISE, *_SHAPES, *DENSE, *DYNAMIC, *_STAGES, pooling_cases, mean_cases)
_ON_CPU = (depthwise_window_cases, narrow_cases, block_cases, word_block_cases)
_FLOAT_STEPS = (float_depthwise_cases, formula_cases, reduction_cases)
_OTHERS = (low_bit_cases, layout_cases, pad_cases, feature_cases)
ALL = (*ON_CUDA, *_ON_CPU, *_FLOAT_STEPS, *_OTHERS)


def cases_of(*families):
    with np.errstate(all="ignore"):
        return [case for family in families for case in family(np.random.default_rng(0))]
