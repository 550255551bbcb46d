"""The draw tests. To add one, implement `DrawTest` in a module and list it here."""

from truepost.verdict.draw_test import DrawTest
from truepost.verdict.tests import dependence, marginal, score, support

# Findings of equal priority on one element are reported in this order.
DRAW_TESTS: list[DrawTest] = [support, marginal, dependence, score]
