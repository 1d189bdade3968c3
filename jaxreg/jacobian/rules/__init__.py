"""Rules, by the name of their primitive. To add one, write its file and list it here."""

from jaxreg.jacobian.rules.dense import dense
from jaxreg.jacobian.rules.factoring import Rule

RULES: dict[str, Rule] = {"dot_general": dense}
