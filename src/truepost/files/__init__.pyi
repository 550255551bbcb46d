from .draws import read_draws as read_draws
from .tables import read_table as read_table
