"""How each kind of experiment is analysed. `evenhand.config.kinds` has the matching config strategies."""

from evenhand.config.model import Kind
from evenhand_analysis.report.kinds.ab_test import AbTest
from evenhand_analysis.report.kinds.bandit import Bandit
from evenhand_analysis.report.kinds.interleaving import Interleaving
from evenhand_analysis.report.kinds.strategy import Strategy

STRATEGIES: dict[Kind, Strategy] = {"ab": AbTest(), "interleaving": Interleaving(), "bandit": Bandit()}
