"""Speculation: choosing the guessed tokens that a step decodes beside its requests' own.

A step of a few rows takes little longer than one of a single row, since both read all the weights.
Each guess has a chance of being right and each row has a cost, so a step takes the drafts that give
the most tokens for its time. They change no result: each token is still drawn from its own logits.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import numpy as np

from llamacy import _native
from llamacy._support.arguments import Floats, Ids
from llamacy._support.resource import Resource, handle_of
from llamacy.engine.guessers import DraftModel, Guesser, HeadGuesser
from llamacy.engine.guesses import Guesses, Kind
from llamacy.engine.request import DecodingRequest
from llamacy.engine.step_costs import MAX_ROWS, StepCosts
from llamacy.errors import AbortedError, LlamacyError
from llamacy.modeling.definition import Definition
from llamacy.modeling.loaded import LoadedModel
from llamacy.runtime.executor import Executor

# No network is asked where a free guess is this likely.
_LIKELY = 0.8
# A guess is not worth a row of any step if it is less likely than this.
_HOPELESS = 0.04
# A network's guess is known by its probability there, in so many bands.
_N_BANDS = 5

# They outlive a context, since a task on a Model makes one for each call. The key is the threads.
_costs: "weakref.WeakKeyDictionary[Definition, dict[int, StepCosts]]" = weakref.WeakKeyDictionary()


def _kind_of_guess(guesser: Guesser, probability: float, is_repeat: bool) -> Kind:
    band = min(int(probability * _N_BANDS), _N_BANDS - 1)
    prior = 0.15 + 0.85 * (band + 0.5) / _N_BANDS
    source = guesser.kind.source
    return Kind(f"{source} and repeat", (1 + 2 * prior) / 3) if is_repeat else Kind(source, prior)


class Drafter:
    """Plans the drafts of one context's steps."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._guesses: dict[DecodingRequest, Guesses] = {}
        self._head: HeadGuesser | None = None
        # By the user's Model, so that dropping that frees its weights.
        self._models: weakref.WeakKeyDictionary[Resource[LoadedModel], DraftModel] = (
            weakref.WeakKeyDictionary()
        )
        self._failed: set[tuple[Guesses, Guesser]] = set()
        self._unit = 0.0  # the seconds of a step of one row
        self._latest_step = 0, 0, 0.0  # its requests, rows and seconds

    @property
    def _costs(self) -> StepCosts:
        by_threads = _costs.setdefault(self._executor.definition, {})
        n_threads = self._executor.params.n_threads
        return by_threads.get(n_threads) or by_threads.setdefault(n_threads, StepCosts())

    # ---- Following the batch ----

    def forget(self, request: DecodingRequest) -> None:
        if guesses := self._guesses.pop(request, None):
            for guesser in filter(None, (self._head, *self._models.values())):
                guesser.forget(guesses)
                self._failed.discard((guesses, guesser))

    def clear(self) -> None:
        """Forgets everything, since an exception may have left it half changed."""
        self._guesses, self._failed, self._head = {}, set(), None
        self._models.clear()

    def needs_hidden(self, requests: Iterable[DecodingRequest]) -> bool:
        """Says whether the next step must give hidden states, for `record_hidden`."""
        return bool(self._executor.definition.mtp) and any(each.drafting for each in requests)

    def record_hidden(self, request: DecodingRequest, rows: Floats) -> None:
        if request.drafting and self._executor.definition.mtp:
            self._guesses_of(request).record_hidden(rows)

    def record_step(self, n_requests: int, n_rows: int, seconds: float) -> None:
        """Takes the duration of a step that had no prompt in it."""
        if n_rows > MAX_ROWS or seconds <= 0:
            return
        costs, (n_requests_before, *before) = self._costs, self._latest_step
        if n_requests == n_requests_before and n_rows != before[0]:
            few, many = sorted([self._latest_step[1:], (n_rows, seconds)])
            costs.compare(*few, *many)
        unit = seconds / costs.of[n_rows]
        self._unit = 0.7 * (self._unit or unit) + 0.3 * unit
        self._latest_step = n_requests, n_rows, seconds

    def _guesses_of(self, request: DecodingRequest) -> Guesses:
        return self._guesses.get(request) or self._guesses.setdefault(request, Guesses(request))

    def _guessers_of(self, guesses: Guesses) -> list[Guesser]:
        executor, drafting = self._executor, guesses.request.drafting
        guessers: list[Guesser] = []
        if head := executor.definition.mtp:
            self._head = self._head or HeadGuesser(executor, head)
            guessers.append(self._head)
        if drafting and (model := drafting.model) and not model.closed:
            with suppress(LlamacyError, MemoryError):  # Another thread may be closing it.
                if model not in self._models:
                    self._models[model] = DraftModel(executor, handle_of(model))
                guessers.append(self._models[model])
        return [guesser for guesser in guessers if (guesses, guesser) not in self._failed]

    # ---- Planning ----

    def plan(
        self, requests: Sequence[DecodingRequest], room: int, cancelled: Callable[[], bool]
    ) -> dict[DecodingRequest, Ids]:
        """Returns at most `room` drafts in all, for requests that each have one token to decode."""
        everyone = [self._guesses_of(request) for request in requests if request.drafting]
        for guesses in everyone:
            guesses.start_over()
        guessers = {guesses: self._guessers_of(guesses) for guesses in everyone}
        growing, spent = everyone, 0.0  # on networks, in steps of one row
        for depth in range(room):
            growing = [each for each in growing if each.has_room and each.chance > _HOPELESS]
            for guesser, asked in self._worth_asking(guessers, growing, len(requests), spent):
                spent += guesser.seconds / self._unit
                self._ask(guesser, asked, cancelled)
            for guesses in growing:
                if len(guesses.tokens) == depth and (free := guesses.free_guess()):
                    guesses.add(*free)
            if not (growing := [each for each in growing if len(each.tokens) > depth]):
                break
        counts, _ = self._best_step(everyone, len(requests), room, spent)
        return {
            guesses.request: np.array(guesses.tokens[:count], np.int32)
            for guesses, count in zip(everyone, counts, strict=True)
            if count
        }

    def _best_step(
        self, everyone: Sequence[Guesses], n_requests: int, room: int, spent: float
    ) -> tuple[list[int], float]:
        """Returns how many guesses of each give the most tokens for the time, and that rate."""
        costs, counts = self._costs.of, [0] * len(everyone)
        ranked = sorted((-c, i) for i, guesses in enumerate(everyone) for c in guesses.chances)
        expected = float(n_requests)
        best_rate, n_best = expected / (costs[n_requests] + spent), 0
        for n_drafts, (negated_chance, _) in enumerate(ranked[:room], 1):
            expected -= negated_chance
            if (rate := expected / (costs[n_requests + n_drafts] + spent)) > best_rate:
                best_rate, n_best = rate, n_drafts
        for _, index in ranked[:n_best]:
            counts[index] += 1
        return counts, best_rate

    def _worth_asking(
        self,
        guessers: dict[Guesses, list[Guesser]],
        growing: Sequence[Guesses],
        n_requests: int,
        spent: float,
    ) -> list[tuple[Guesser, list[Guesses]]]:
        """Returns the networks whose next guesses would repay their time, and whom each serves."""
        if not self._unit or not any(guessers.values()):
            return []
        costs = self._costs.of
        counts, rate = self._best_step(list(guessers), n_requests, MAX_ROWS - n_requests, spent)
        n_rows = min(n_requests + sum(counts), MAX_ROWS - 1)
        row_price = rate * (costs[n_rows + 1] - costs[n_rows])  # in tokens
        gains: dict[Guesser, dict[Guesses, float]] = {}
        for guesses in growing:
            free = guesses.free_guess()
            able = [guesser for guesser in guessers[guesses] if guesser.can_continue(guesses)]
            if not able or (free and guesses.rate(free[1]) >= _LIKELY):
                continue
            worth = {each: guesses.rate(each.kind) - each.seconds / self._unit for each in able}
            best = max(able, key=worth.__getitem__)
            if (gain := guesses.chance * guesses.rate(best.kind) - row_price) > 0:
                gains.setdefault(best, {})[guesses] = gain
        chosen = [
            (guesser, list(own))
            for guesser, own in gains.items()
            if sum(own.values()) > rate * guesser.seconds / self._unit
        ]
        for guesses in growing:
            for guesser in guessers[guesses] if not guesses.tokens else ():
                if guesser not in dict(chosen):
                    # What keeps a network out of use may have been bad luck.
                    guesses.fade(guesser.kind)
                    guesser.seconds *= 0.995
        return chosen

    def _ask(self, guesser: Guesser, asked: list[Guesses], cancelled: Callable[[], bool]) -> None:
        """Adds a network's next guess to each of `asked`. If it fails, they go on without it."""
        try:
            rows = guesser.logits(asked, cancelled)
        except (LlamacyError, FloatingPointError, MemoryError) as error:
            if isinstance(error, AbortedError) and not guesser.closed:
                raise
            self._failed |= {(guesses, guesser) for guesses in asked}
            return
        if not rows:
            return
        executor, ready = self._executor, [asked[index] for index in rows]
        n_vocab = executor.definition.declared.n_vocab
        logits = np.full((len(rows), n_vocab), -np.inf, np.float32)
        for padded, row in zip(logits, rows.values(), strict=True):
            padded[: len(row)] = row[:n_vocab]
        draws = [
            each.request.draw_ahead(row, each.text())
            for each, row in zip(ready, logits, strict=True)
        ]
        tokens = executor.sampler.draw(draws, executor.new_call(len(draws), cancelled=cancelled))
        totals = np.empty(len(logits))
        _native.log_sum_exp(logits, totals)
        for guesses, token, row, total in zip(ready, tokens, logits, totals, strict=True):
            if token >= 0 and np.isfinite(total):
                is_repeat = (free := guesses.free_guess()) is not None and free[0] == token
                kind = _kind_of_guess(guesser, np.exp(row[token] - total), is_repeat)
                guesses.add(token, kind, guesser.kind)
