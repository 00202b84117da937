"""Exact rewrites of a transformer's float nodes into the forms that onnxruntime runs faster."""

import onnx_ir as ir

_SWAP_HEADS = (0, 2, 1, 3)


def keep_norms_apart(graph: ir.Graph) -> None:
    """Write a residual Add as Sum, so that it is not fused with the LayerNormalization after it.

    On the CPU, onnxruntime's SkipLayerNormalization takes several times as long as the two nodes.
    """
    for node in graph:
        residual = node.op_type == "Add" and node.outputs[0].dtype == ir.DataType.FLOAT
        readers = (reader.op_type for reader in node.outputs[0].consumers())
        if residual and "LayerNormalization" in readers:
            node.op_type = "Sum"


def merge_heads(graph: ir.Graph) -> None:
    """Let Attention split the heads itself, which saves four copies of the activations."""
    for node in [node for node in graph if node.op_type == "Attention"]:
        split = [_before_splitting(value) for value in node.inputs[:3]]
        merged = _after_merging(node.outputs[0])
        if None in split or merged is None or any(node.inputs[4:]):
            continue
        heads = [value.shape[1] for value in node.inputs[:2] if value and value.shape]
        for name, count in zip(("q_num_heads", "kv_num_heads"), heads, strict=True):
            assert isinstance(count, int)
            node.attributes[name] = ir.AttrInt64(name, count)
        for index, value in enumerate(split):
            node.replace_input_with(index, value)
        node.outputs[0].shape = merged.shape
        merged.replace_all_uses_with(node.outputs[0])


def _swaps_heads(node: ir.Node) -> bool:
    return (
        node.op_type == "Transpose" and tuple(node.attributes.get_ints("perm", ())) == _SWAP_HEADS
    )


def _only_splits(flat: ir.Value | None, split: ir.Value | None) -> bool:
    """Whether one is [batch, length, heads * size] and the other [batch, length, heads, size]."""
    if not (flat and split and flat.shape and split.shape):
        return False
    if (len(flat.shape), len(split.shape)) != (3, 4) or flat.shape[:2] != split.shape[:2]:
        return False
    known = all(isinstance(size, int) or size.value for size in flat.shape[:2])
    return known and isinstance(split.shape[2], int)


def _before_splitting(heads: ir.Value | None) -> ir.Value | None:
    swap = heads and heads.producer()
    split = swap.inputs[0] if swap and _swaps_heads(swap) else None
    reshape = split and split.producer()
    if reshape and reshape.op_type == "Reshape" and _only_splits(reshape.inputs[0], split):
        return reshape.inputs[0]
    return None


def _after_merging(heads: ir.Value) -> ir.Value | None:
    def only_reader(value: ir.Value) -> ir.Node | None:
        readers = value.consumers()
        return readers[0] if len(readers) == 1 and not value.is_graph_output() else None

    swap = only_reader(heads)
    reshape = only_reader(swap.outputs[0]) if swap and _swaps_heads(swap) else None
    if not (reshape and reshape.op_type == "Reshape") or reshape.outputs[0].is_graph_output():
        return None
    return reshape.outputs[0] if _only_splits(reshape.outputs[0], reshape.inputs[0]) else None
