"""An evaluation's metrics in words. Where they bear no verdict, it says why."""

from collections.abc import Mapping, Sequence
from typing import Any

from maddpg.core.text import aligned, printable
from maddpg.evaluation.statistics import CONCLUSIVE, FEWEST
from maddpg.runs.observers import Observer

UNPAIRED = "on other episodes, since the environment does not repeat one from its seed"
Result = Mapping[str, Any]


def table(result: Result) -> str:
    rows = {
        **{f"return of {name}": value for name, value in result["returns"].items()},
        **result["metrics"],
        "episode length": result["length"],
        "score": result["score"],
    }
    played = f"{result['episodes']} episode{'s' * (result['episodes'] != 1)}"
    cells = [[played, "mean", "95% interval"]]
    for label, value in rows.items():
        interval = "-" if value["low"] is None else f"{value['low']:.3f} to {value['high']:.3f}"
        cells.append([label, _number(value["mean"]), interval])
    lines = aligned(cells)
    lines.append(f"The score is the {result['score_meaning']}.")
    if result["distinct_episodes"] < result["episodes"]:
        lines.append(f"They count as {result['distinct_episodes']}, since repeats count once.")
    if result["cut_off"]:
        lines.append(f"{result['cut_off']} episodes were cut off at max_steps.")
    if result["unfamiliar"] or result["fallback"]:
        handed = f", and {result['fallback']} played those" if result["fallback"] else ""
        lines.append(
            f"{result['unfamiliar'] or 0:.2%} of the policy's steps were unfamiliar{handed}."
        )
    return "\n".join(map(printable, lines + _scenario_table(result["scenarios"])))


def verdict(result: Result) -> list[str]:
    """From the `baseline` and the `costs` of a summary, or of an evaluation."""
    over = [f"'{name}'" for name, cost in result["costs"].items() if is_over(cost)]
    lines = _beside_baseline(result["baseline"], over) if result.get("baseline") else []
    cut = bool(result.get("cut_off") or result.get("eval_cut_off"))
    lines += [_cost_line(name, cost, cut) for name, cost in result["costs"].items()]
    return [printable(line) for line in lines]


class Verdict(Observer):
    def finish(self, summary: dict[str, Any]) -> None:
        for line in verdict(summary):
            print(line)


def _scenario_table(rows: Sequence[Result]) -> list[str]:
    if not rows:
        return []
    keys = [key for key in ("score", "baseline", "gain") if key in rows[0]]
    cells = [["scenario", *keys, *rows[0]["costs"]]]
    for row in rows:
        numbers = [*(row[key] for key in keys), *row["costs"].values()]
        cells.append([_name(row), *map(_number, numbers)])
    worst = worst_scenario(rows)
    ending = f"The worst scenario is {_name(worst)}, with a {keys[-1]} of {worst[keys[-1]]:.3f}."
    return ["", *aligned(cells), ending]


def worst_scenario(rows: Sequence[Result]) -> Result:
    """By the gain over the baseline, if there is one."""
    return min(rows, key=lambda row: row.get("gain", row["score"]))


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _name(row: Result) -> str:
    options = row["scenario"] if isinstance(row["scenario"], Mapping) else {"seed": row["scenario"]}
    return " ".join(f"{key}={value}" for key, value in options.items())


def is_over(cost: Result) -> bool:
    return None not in (cost["mean"], cost["bound"]) and cost["mean"] > cost["bound"]


def _cost_line(name: str, cost: Result, cut: bool) -> str:
    if cost["mean"] is None:
        unknown = ", so nothing shows that its limit was kept" * (cost["bound"] is not None)
        return f"Cost '{name}': an episode never reported it, or it is not finite{unknown}."
    line = f"Cost '{name}': {cost['mean']:.4g} an episode{_interval(cost)}."
    if cost["bound"] is None:
        return line
    limit = f"limit of {cost['bound']:.4g}"
    if cost["kept"] is not None:
        return f"{line} The {limit} was {'kept' if cost['kept'] else 'NOT kept'}."
    if cut:
        return f"{line} There is no verdict on the {limit}, since episodes were cut off."
    if is_over(cost):
        return f"{line} That is OVER the {limit}, though it may be chance."
    if count := cost.get("scenarios"):
        these = "this one scenario" if count == 1 else f"these {count} scenarios"
        return (
            f"{line} That is within the {limit} on {these}, but another could have a rare, large "
            f"cost. Ruling that out takes more scenarios, perhaps {CONCLUSIVE} or more."
        )
    return (
        f"{line} That is within the {limit}, but the episodes are too few to rule out a rare, "
        f"large cost. That can take {CONCLUSIVE} or more."
    )


def _beside_baseline(own: Result, over: Sequence[str]) -> list[str]:
    how = ("not shown to be better than", "better than", "WORSE than")[own["sign"]]
    head = f"The policy is {how} the baseline {own['name']}, which scores {own['baseline']:.3f}"
    if over:
        joint = "but" if own["sign"] > 0 else "and"
        head += f", {joint} the policy did NOT keep its limit on {' or '.join(over)}"
    lines = [f"{head}."]
    share = f", or {own['gain']['mean'] / abs(own['baseline']):+.2%}" if own["baseline"] else ""
    where = "on the same episodes" if own["paired"] else UNPAIRED
    lines.append(f"  score: {own['gain']['mean']:+.4g}{_interval(own['gain'])}{share}, {where}")
    if own["cut_off"]:
        lines.append(f"  There is no verdict, since {own['cut_off']} episodes were cut off.")
    elif (count := own["distinct_episodes"]) < FEWEST:
        lines.append(f"  A verdict takes {FEWEST} distinct episodes, and this had {count}.")
    for name, pair in [*own["metrics"].items(), *own["costs"].items()]:
        if None not in ((gain := pair["gain"])["mean"], pair["baseline"]):
            how = ("no clear difference from", "higher than", "lower than")[pair["sign"]]
            change = f"{gain['mean']:+.4g}{_interval(gain)}"
            lines.append(f"  {name}: {change}, {how} the baseline's {pair['baseline']:.4g}")
    if own["leaves_out"]:
        lines.append(f"  The baseline leaves {', '.join(own['leaves_out'])} to the policy.")
    return lines


def _interval(value: Result) -> str:
    if value["low"] is None:
        return ""
    return f" (95% interval {value['low']:.4g} to {value['high']:.4g})"
