"""Calling the BEV pooling of mx_driving, for Ascend NPUs."""

import types
from typing import Any

from mx_driving import bev_pool_v3 as pool
from mx_driving.ops.bev_pool_v3 import BEVPoolV3

__all__ = ["gradients", "pool"]


def gradients(
    grad_out: Any, depth: Any, feat: Any, ranks_depth: Any, ranks_feat: Any, rows: Any
) -> dict[str, Any]:
    # The ranks are saved in another order than they are passed.
    context = types.SimpleNamespace(saved_tensors=(depth, feat, ranks_feat, ranks_depth, rows))
    # bev_pool_v3 moves the channels forward after BEVPoolV3, whose gradient therefore has them last.
    grad_depth, grad_feat, *_ = BEVPoolV3.backward(context, grad_out.permute(0, 2, 3, 4, 1).contiguous())
    return {"depth": grad_depth, "feat": grad_feat}
