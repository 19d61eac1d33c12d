"""What kernels have in common on every device."""

from .call import Call, Layout


# These copy each operand that is not contiguous.
NEEDS_CONTIGUOUS = {
    *("aten::_log_softmax", "aten::_log_softmax_backward_data"),
    *("aten::_softmax", "aten::_softmax_backward_data"),
    *("aten::native_layer_norm", "aten::native_layer_norm_backward"),
    *("aten::_fused_rms_norm", "aten::_fused_rms_norm_backward"),
}
_MATMULS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")
# These only make, fill or move elements.
_MOVES = {
    *("aten::_to_copy", "aten::cat", "aten::stack", "aten::clone", "aten::copy"),
    *("aten::constant_pad_nd", "aten::embedding", "aten::flip", "aten::gather"),
    *("aten::fill", "aten::lift_fresh_copy", "aten::repeat", "aten::scatter"),
    *("aten::scatter_add", "aten::select_backward", "aten::select_scatter"),
    *("aten::slice_backward", "aten::slice_scatter", "aten::tril", "aten::triu"),
    *("aten::empty_like", "aten::full_like", "aten::ones_like", "aten::zeros_like"),
    *("aten::new_empty", "aten::new_empty_strided", "aten::new_full", "aten::new_ones"),
    *("aten::new_zeros", "aten::rand_like", "aten::randn_like", "aten::index"),
    *("prims::convert_element_type", "prims::rev", "_c10d_functional::wait_tensor"),
}


def needs_no_scratch(call: Call) -> bool:
    is_factory = not call.operands and call.name.startswith(("aten::", "prims::"))
    return is_factory or call.name in _MOVES or call.name.startswith("aten::_foreach_")


def copies_for_blas(call: Call) -> int | None:
    """Return the bytes of operands that a matmul must copy, or None for another op."""
    if call.name not in _MATMULS:
        return None
    return sum(each.bytes for each in call.operands[-2:] if not _suits_blas(each))


def _suits_blas(matrix: Layout) -> bool:
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.strides[-2:]
    by_rows = (across == 1 or columns == 1) and (down >= columns or rows == 1)
    return by_rows or (down == 1 or rows == 1) and (across >= rows or columns == 1)
