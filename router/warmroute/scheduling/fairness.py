"""A worker's fair share of conversations, which keeps one warm prefix from drawing them all."""

from warmroute.scheduling.policies import Choice

# How many conversations a worker may have beyond the lightest one: at most this many for being
# warmer, and in any case this many, or this share of the lightest one's.
_MOST_SLACK = 7
_LEAST_SLACK = 1
_SLACK_SHARE = 0.25


def excess_conversations(choice: Choice, returning: float) -> list[float]:
    """How many each worker has beyond its share. A slower worker's count for more."""
    targets = choice.targets
    scales = [target.rates.prefill.scale for target in targets]
    fastest = min(scales)
    burdens = [
        (target.load.requests + returning * len(target.load.rests)) * scale / fastest
        for target, scale in zip(targets, scales, strict=True)
    ]
    cached = [match.cached_tokens for match in choice.matches]
    warmest, lightest = max(cached), min(burdens)
    burden, at = min([(burdens[at], at) for at, tokens in enumerate(cached) if tokens == warmest])
    slack: float = _MOST_SLACK
    if choice.conversation.home is None:
        # A newcomer is worth packing in as far as what it shares outweighs what it brings.
        # Siblings whose prefix is still being computed all get to join it.
        gain = warmest / (2 * max(choice.tokens - warmest, 1))
        slack = min(max(gain, len(targets[at].load.queue) if warmest else 0), _MOST_SLACK)
    fair = min(_share(lightest, slack), _share(burden, 0))
    excesses = [max(burden - fair, 0.0) for burden in burdens]
    if choice.hinted in targets and choice.conversation.home is None:
        at = targets.index(choice.hinted)
        excesses[at] = max(burdens[at] - _share(lightest, _MOST_SLACK), 0.0)
    return excesses


def _share(lightest: float, slack: float) -> float:
    return lightest + max(slack, _LEAST_SLACK, _SLACK_SHARE * lightest)
