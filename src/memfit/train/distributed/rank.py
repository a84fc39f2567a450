"""A job as one of several ranks: its part of the memory and the cores, and one plan and receipt for all."""

import json
import os
import socket
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from memfit.errors import InputError
from memfit.job.life_cycle import T, WritingJob
from memfit.job.output.changes import what_changed
from memfit.memory.budget import Budget
from memfit.memory.footprint import Footprint
from memfit.memory.limits import usable_cores
from memfit.memory.meter import Meter, process_bytes, shared_out_bytes
from memfit.memory.plan import Plan
from memfit.memory.receipt import Receipt
from memfit.memory.sizes import round_up
from memfit.train.distributed.process_group import ProcessGroup
from memfit.train.options import TrainOptions


@dataclass(frozen=True)
class Tree:
    """Ranks forked from one parent, under one budget. Each has an equal part of what the parent leaves."""

    budget: Budget
    workers: int  # fewer are forked, to work out the refusal, if the budget cannot even start so many
    parent_bytes: int
    copied_bytes: int  # the most of the parent's pages that a rank writes to, and so copies
    inherited_bytes: int = 0  # resident in this rank as it was forked

    @property
    def part(self) -> Budget:
        limit, available = self.budget.limit_bytes, self.budget.available_bytes
        return replace(
            self.budget,
            limit_bytes=max(0, limit - self.parent_bytes) // self.workers,
            available_bytes=None
            if available is None
            else max(0, available - self.parent_bytes) // self.workers,
        )


class Rank(WritingJob):
    """Only the leader prints, and writes the receipt."""

    options: TrainOptions

    def __init__(
        self, options: TrainOptions, whole_process: bool, group: ProcessGroup, tree: Tree | None
    ) -> None:
        self.group, self._tree, ranks = group, tree, group.ranks
        own: dict[str, Any] = {} if group.is_leader else {"quiet": True, "receipt": None}
        if ranks.local_size > 1:
            cores = options.threads if tree and options.threads else usable_cores()
            if tree or not options.threads:
                own["threads"] = max(1, cores // ranks.local_size)
            if options.device == "cuda":
                own["device"] = f"cuda:{ranks.local_rank}"
        super().__init__(replace(options, **own), whole_process)
        if tree:
            self.budget = tree.part
        else:
            limit, available = self.budget.limit_bytes, self.budget.available_bytes
            if options.budget is None and not os.environ.get("MEMFIT_BUDGET"):
                limit //= ranks.local_size
            self.budget = replace(
                self.budget, limit_bytes=limit, available_bytes=available and available // ranks.local_size
            )
        self.whole_budget_bytes = (tree.budget if tree else self.budget).limit_bytes
        self.place = {"rank": group.rank, "ranks": group.size} if group.size > 1 else {}

    def begin(self, *files: Path, inputs: Iterable[Path] = ()) -> None:
        super().begin(*files, inputs=inputs)
        if self._tree:
            self.meter = Meter(whole_process=True, inherited_bytes=self._tree.inherited_bytes)

    @property
    def own_start_bytes(self) -> int:
        return self.meter.baseline_bytes + (self._tree.copied_bytes if self._tree else 0)

    def require_same(self, facts: dict[str, Any]) -> None:
        leaders, own = self.group.broadcast_object(facts), json.loads(json.dumps(facts))
        for rank, change in enumerate(self.group.gather(what_changed(leaders, own))):
            if change:
                raise InputError(
                    f"from rank 0 to rank {rank}, {change} changed: give every rank the same flags, and "
                    "every host a copy of the same model"
                )

    def on_this_host(self, count: int) -> int:
        """The sum over the ranks that run here."""
        name = socket.gethostname()
        return sum(theirs for host, theirs in self.group.gather([name, count]) if host == name)

    def accept(self, plan: Plan[Any], details: dict[str, Any], name: str) -> Receipt:
        """All the ranks go on, or all refuse, and name a budget that is enough for any of them."""
        size, tree = self.group.size, self._tree
        if size == 1:
            return super().accept(plan, details, name)
        plans = [
            Plan(None, Footprint(parts), budget_bytes, smallest_bytes, shortage=shortage, device=plan.device)
            for parts, budget_bytes, smallest_bytes, shortage in self.group.gather(
                [plan.footprint.peak_parts, plan.budget_bytes, plan.smallest_budget_bytes, plan.shortage]
            )
        ]
        for share, theirs in zip(details["shares"], plans, strict=True):
            share["planned_peak_bytes"] = theirs.footprint.peak_bytes
        alike = len(set(self.group.gather(details["summary"]))) == 1  # each rank chooses its own way
        where = "each" if alike else f"rank {self.group.rank}"
        details |= self.place | {"summary": f"{size} ranks; on {where}, {details['summary']}"}
        smallest_bytes = max(theirs.smallest_budget_bytes for theirs in plans)
        if tree is None:
            tightest = max(plans, key=lambda theirs: theirs.footprint.peak_bytes - theirs.budget_bytes)
            shortage = next((theirs.shortage for theirs in plans if theirs.shortage), "")
            whole = replace(tightest, smallest_budget_bytes=smallest_bytes, shortage=shortage)
            return self._accept(whole, details, f"each rank of {name}")
        parts = Counter({"Python and libraries": tree.parent_bytes})
        for theirs in islice(cycle(plans), tree.workers):
            parts.update(theirs.footprint.held)
        smallest_bytes = round_up(tree.parent_bytes + tree.workers * smallest_bytes)
        whole = Plan(None, Footprint(parts), tree.budget.limit_bytes, smallest_bytes, device=plan.device)
        return self._accept(whole, details, f"{name} in {tree.workers} workers")

    def _accept(self, whole: Plan[Any], details: dict[str, Any], name: str) -> Receipt:
        budget = self.budget
        # Each host has weighed its own plan against its own memory, and the answers have been gathered.
        self.budget = self._tree.budget if self._tree else replace(budget, available_bytes=None)
        try:
            return super().accept(whole, details, name)
        finally:
            self.budget = budget

    def receipt_of(
        self, budget_bytes: int, smallest_bytes: int, planned_bytes: int, plan: dict[str, Any]
    ) -> Receipt:
        """A launcher's ranks each have a plan, and those of one host share a container."""
        receipt = super().receipt_of(budget_bytes, smallest_bytes, planned_bytes, plan)
        if self._tree or self.group.ranks.own_inputs:
            return receipt
        return replace(
            receipt, safe_limit_bytes=(receipt.safe_limit_bytes or 0) * self.group.ranks.local_size
        )

    def on_leader(self, call: Callable[[], T]) -> T:
        found: T = self.group.broadcast_object(call() if self.group.is_leader else None)
        return found

    def measured(self, receipt: Receipt) -> Receipt:
        """The peak is the largest rank's; for a tree, the sum, as if all had peaked at once."""
        receipt = super().measured(receipt)
        peak_bytes = receipt.measured_peak_bytes or 0
        if self._tree:
            # What a rank shares is counted once, so its peak is put in terms of its share now.
            peak_bytes += self._tree.inherited_bytes - process_bytes() + shared_out_bytes(os.getpid())
            peak_bytes += shared_out_bytes(os.getppid()) // self.group.size
        peaks = self.group.gather(peak_bytes)
        for share, theirs in zip(receipt.plan.get("shares", ()), peaks, strict=False):
            share["measured_peak_bytes"] = theirs
        return replace(receipt, measured_peak_bytes=sum(peaks) if self._tree else max(peaks))
