SCRIPT = """
import pymc as pm

with pm.Model() as model:
    pm.Categorical("rating", pm.Dirichlet("p", [2, 3, 4]), observed={})
"""


def test_lint_exits_with_1_only_for_an_error(run_cli, write_file):
    write_file("invalid.py", SCRIPT.format([1, 3, 2]))
    write_file("valid.py", SCRIPT.format([0, 2, 1]))
    result = run_cli("lint invalid.py valid.py --json")
    assert result.status == 1
    assert [[x["code"] for x in r["findings"]] for r in result.records] == [["out-of-support"], []]
    result = run_cli("lint valid.py")
    assert (result.status, result.out) == (0, "valid.py: no findings.\n")
