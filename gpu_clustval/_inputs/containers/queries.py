"""The forms of a lazy query whose row order is the same on every run. All others are unordered.

For DuckDB these are a scan of one table or file, and an ORDER BY on a unique key. They are
recognized in the syntax tree that its `json_serialize_sql` returns.
"""

import json
import sys
from collections.abc import Iterator
from typing import Any

from gpu_clustval._inputs.libraries import is_instance_of

type Node = dict[str, Any]

_ROWWISE_EXPRESSIONS = frozenset(
    ["COLUMN_REF", "STAR", "CONSTANT", "CAST", "TYPE", "FUNCTION", "OPERATOR"]
) | {"COMPARISON", "BETWEEN", "CONJUNCTION", "CASE"}
_FILE_READERS = frozenset(["read_parquet", "parquet_scan", "read_csv", "read_csv_auto"])


def has_stable_order(stream: Any) -> bool:
    """Return whether every evaluation of an Arrow stream returns its rows in the same order."""
    if not is_instance_of(stream, "duckdb", "DuckDBPyRelation"):
        # Other engines' lazy queries, such as those of DataFusion, Spark and Ibis.
        return not (hasattr(type(stream), "explain") or hasattr(type(stream), "execute"))
    try:
        tree = json.loads(_call_function(stream, "json_serialize_sql", stream.sql_query()))
        select = {} if tree["error"] else tree["statements"][0]["node"]
        return select.get("type") == "SELECT_NODE" and (
            _is_scan(stream, select) or _is_sorted_by_unique_key(stream, tree, select)
        )
    except sys.modules["duckdb"].Error:
        return False


def _is_scan(relation: Any, select: Node) -> bool:
    """Return whether this is SELECT ... FROM one table or file, with at most WHERE and LIMIT."""
    source = select["from_table"]
    other_clauses = (select[name] for name in ("group_sets", "having", "qualify", "sample"))
    if (
        any([*other_clauses, select["cte_map"]["map"], source["sample"]])
        or select["aggregate_handling"] != "STANDARD_HANDLING"  # GROUP BY ALL
        or any(modifier["type"] != "LIMIT_MODIFIER" for modifier in select["modifiers"])
        or not _ROWWISE_EXPRESSIONS.issuperset(_find_expression_classes(select))
    ):
        return False
    if source["type"] == "BASE_TABLE":  # or a view, which may hold any query
        name = _quote_sql(source["table_name"].lower())
        is_single_source = f"{name} NOT IN (SELECT lower(view_name) FROM duckdb_views()) AND (" + (
            f"{name} LIKE '%.%' OR {name} IN (SELECT lower(table_name) FROM duckdb_tables()))"
        )
    elif source.get("function", {}).get("function_name") in _FILE_READERS:
        is_single_source = "true"
    else:
        return False
    return _evaluate_sql(
        relation, f"current_setting('preserve_insertion_order') AND {is_single_source}"
    )


def _is_sorted_by_unique_key(relation: Any, tree: Node, select: Node) -> bool:
    """Run the query for its ORDER BY columns alone, and return whether no two rows tie."""
    if [modifier["type"] for modifier in select["modifiers"]] != ["ORDER_MODIFIER"]:
        return False
    aliases = {item["alias"].lower() for item in select["select_list"]}
    key_names: list[str] = []
    for order in select["modifiers"].pop()["orders"]:
        key = order["expression"]
        if key["class"] != "COLUMN_REF":
            return False
        name = ".".join(key["column_names"]).lower()
        if name not in aliases:  # as in ORDER BY, an alias shadows a column
            name = f"gpu_clustval_key_{len(key_names)}"
            select["select_list"].append(key | {"alias": name})
        key_names.append(_quote_sql(name, '"'))
    query = _call_function(relation, "json_deserialize_sql", json.dumps(tree))
    is_unique = f"count(*) > 0 AND count(*) = count(DISTINCT row({', '.join(key_names)}))"
    return _evaluate_sql(relation, f"(SELECT {is_unique} FROM ({query}))")


def _find_expression_classes(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        if "class" in node:
            yield node["class"]
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from _find_expression_classes(child)


def _call_function(relation: Any, function: str, argument: str) -> str:
    return _evaluate_sql(relation, f"{function}({_quote_sql(argument)})")


def _evaluate_sql(relation: Any, expression: str) -> Any:
    """Evaluate an expression on the relation's connection, without reading the relation."""
    return relation.limit(0).aggregate("count(*)").project(expression).fetchall()[0][0]


def _quote_sql(text: str, mark: str = "'") -> str:
    return mark + text.replace(mark, 2 * mark) + mark
