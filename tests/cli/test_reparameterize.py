SCRIPT = """
import pymc as pm

with pm.Model() as model:
    pm.Normal("x", 0, pm.math.exp(pm.Normal("v", 0, 3) / 2), shape=9)
"""


def test_check_samples_the_reparameterized_funnel(run_cli, write_file):
    write_file("funnel.py", SCRIPT)
    result = run_cli("check funnel.py --reparameterize --json --seed 1")
    assert (result.status, result.records[0]["verdict"]) == (0, "pass")
    assert "x_raw = pm.Normal('x_raw', 0, 1, shape=(9,))" in result.err
