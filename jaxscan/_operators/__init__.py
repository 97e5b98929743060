"""The built-in operators, with a file for each. base.py says what one must define."""

from jaxscan._operators.base import Operator
from jaxscan._operators.extremum import Extremum
from jaxscan._operators.logsumexp import Logsumexp
from jaxscan._operators.product import Product
from jaxscan._operators.recurrence import Recurrence
from jaxscan._operators.sum import Sum

# `associative_scan` recognises these in a user's combine, and then needs no compiler.
SCANS: tuple[type[Operator], ...] = (Sum, Product, Extremum, Logsumexp, Recurrence)
