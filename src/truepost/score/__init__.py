"""Test draws of any PyMC model against its log density, with no reference posterior.

`truepost.score.run.run_score_test` is the entry point. Only `run` and `graph` import PyMC.
"""
