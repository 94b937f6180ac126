"""Schedules a graph's ops in stages, with a barrier between stages, and assigns a buffer to each result."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise

from hfquant.engine import ops
from hfquant.engine.nodes import Node, Value

Stage = list[Node]  # ops that do not depend on one another, and so need no barrier between them


def schedule(nodes: list[Node]) -> list[Stage]:
    """Puts each op in the first stage after those that compute its operands, so that Q, K and V share a stage."""
    ready: dict[Value, int] = {}
    stages: dict[int, Stage] = defaultdict(list)
    for node in nodes:
        number = max((ready.get(value, 0) for value in node.reads), default=0)
        ready |= dict.fromkeys(node.results, number + 1)
        stages[number].append(node)
    return [stages[number] for number in sorted(stages)]


def plan_buffers(stages: list[Stage], external: dict[Value, int]) -> dict[Value, int]:
    """Returns each value's buffer number. `external` numbers the inputs and outputs, and the arena's come after.

    A result overwrites an operand if nothing else will read that, and otherwise takes the buffer of its own shape that
    was freed last, which is the likeliest to be in the cache. Another thread may read a value until its stage ends.
    """
    homes, count = dict(external), len(set(external.values()))
    last_stage = {value: number for number, stage in enumerate(stages) for node in stage for value in node.reads}
    free: dict[tuple[int, int], list[int]] = defaultdict(list)
    for number, stage in enumerate(stages):
        readers = Counter(value for node in stage for value in node.reads)
        dying = [value for value in readers if last_stage[value] == number and value not in external]
        for node in stage:
            for y in node.results:
                if y in homes:
                    continue
                operand = node.may_overwrite if y is node.writes else None
                if operand in dying and readers[operand] == 1:
                    homes[y] = homes[operand]
                    dying.remove(operand)
                elif spare := free[y.extent, y.width]:
                    homes[y] = spare.pop()
                else:
                    homes[y], count = count, count + 1
        for value in dying:
            free[value.extent, value.width].append(homes[value])
    return homes


def link_products(nodes: Iterable[Node]) -> None:
    """Tells each product which weights come next, so that it can prefetch them as it ends."""
    products = [node.arguments for node in nodes if isinstance(node.arguments, ops.Product)]
    for product, following in pairwise(products):
        product.next = following.w
