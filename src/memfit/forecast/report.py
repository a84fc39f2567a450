"""A forecast's receipt on the terminal, which speaks of series."""

from memfit.forecast.scores import describe_scores
from memfit.job.report import Report
from memfit.memory.receipt import Receipt
from memfit.runtime.runner import Layout


class ForecastReport(Report):
    def __init__(self, quiet: bool, horizon: int, cutoffs: int) -> None:
        super().__init__(quiet)
        self._horizon, self._cutoffs = horizon, cutoffs
        self.rows = "forecasts" if cutoffs else "series"

    def amount(self, receipt: Receipt) -> tuple[str, int, int]:
        horizon, cutoffs = self._horizon, self._cutoffs
        words = f"{receipt.plan['series']:,} series, {horizon:,} step{'s' * (horizon > 1)} ahead"
        words += f" of {cutoffs:,} cutoff{'s' * (cutoffs > 1)}" * bool(cutoffs)
        return words + ",", (receipt.rows or 0) // horizon, receipt.plan.get("resumed_rows", 0) // horizon

    def receipt(self, receipt: Receipt, output: str) -> None:
        super().receipt(receipt, output)
        if receipt.scores:
            self.say(describe_scores(receipt.scores))


def describe_way(layout: Layout, context: int, covariates: int, targets: int) -> str:
    parts = [f"weights {layout.weights}", f"{layout.threads} thread{'s' * (layout.threads > 1)}"]
    parts += [f"up to {context:,} past steps"] + [f"{targets:,} series together"] * (targets > 1)
    parts += [f"{covariates:,} covariate{'s' * (covariates > 1)}"] * bool(covariates)
    return ", ".join(["forecast", *parts])
