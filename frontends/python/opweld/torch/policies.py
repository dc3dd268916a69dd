"""Precision policies for single ops, `op:NAME=POLICY`.

NAME is that of a node in AOTAutograd's graph. The nodes are marked here, and the products that
each is lowered to get the policy as their own.
"""

import re
import warnings
from collections.abc import Mapping, Sequence

from torch import fx

from .._native import Error, Graph

# The ATen ops whose lowerings multiply matrices or convolve, and the number that FX may add.
_PRODUCT = re.compile(
    r"(mm|bmm|addmm|baddbmm|_scaled_mm|_grouped_mm|grouped_mm_fallback|convolution"
    r"|_scaled_dot_product_\w+_attention(_for_cpu)?"
    r"|attention|_native_multi_head_attention|_transformer_encoder_layer_fwd)(_backward)?(_\d+)?"
)
_MARK = "opweld_policy"


def split(precision: str | Sequence[str] | None) -> tuple[list[str], dict[str, str]]:
    """The settings for graphs and for kinds of op, and the policy of each op that is named."""
    settings = [precision] if isinstance(precision, str) else precision or []
    general = []
    by_name = {}
    for setting in settings:
        scope, _, policy = setting.rpartition("=")
        if not scope.startswith("op:"):
            general.append(setting)
            continue
        name = scope.removeprefix("op:")
        if not _PRODUCT.fullmatch(name):
            raise Error(
                f"`{setting}` names no product; expected a name from the ATen graph, such as"
                " addmm, mm_1 or convolution_2"
            )
        # An unknown policy is refused now, and not taken for an op that has to fall back.
        Graph("").precision(policy)
        by_name[name] = policy
    return general, by_name


def is_product(node: fx.Node) -> bool:
    return bool(_PRODUCT.fullmatch(node.name))


def mark(graph: fx.Graph, by_name: Mapping[str, str]) -> None:
    """Marks the named products, and those of their gradients. `graph` has all of its passes."""
    if not by_name:
        return
    products = {node.name: node for node in graph.nodes if is_product(node)}
    # The nodes of an op's gradient have its sequence number. So do later ops that have no gradient.
    by_sequence: dict[int, str | None] = {}
    for name, node in products.items():
        if name in by_name:
            node.meta[_MARK] = by_name[name]
        sequence = node.meta.get("seq_nr")
        if node.meta.get("partitioner_tag") != "is_backward":
            by_sequence.setdefault(sequence, by_name.get(name))
        elif by_sequence.get(sequence):
            node.meta.setdefault(_MARK, by_sequence[sequence])

    # It is no error, since the name may be that of a product beyond a graph break.
    for name in by_name:
        if products and name not in products:
            known = ", ".join(products)
            message = f"`op:{name}` names nothing in this graph, whose products are [{known}]"
            warnings.warn(message, stacklevel=1)


def of(node: fx.Node) -> str | None:
    policy: str | None = node.meta.get(_MARK)
    return policy
