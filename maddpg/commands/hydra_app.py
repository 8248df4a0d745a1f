"""Running a function under Hydra, which picks the preset files, sweeps, and launches the jobs."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.core.utils import env_override
from hydra.errors import MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from maddpg.commands import overrides
from maddpg.commands.overrides import parse
from maddpg.commands.preset_files import VISIBLE, PresetFiles, PresetFolders, address, layers_in
from maddpg.core.checks import Seed, check
from maddpg.core.errors import MaddpgError, require, suggest
from maddpg.core.presets import CONF, dump_yaml, names
from maddpg.envs.config import EnvConfig
from maddpg.envs.factory import make_batched
from maddpg.envs.protocol import BatchedEnv
from maddpg.settings.config import Config, plain
from maddpg.settings.layers import GROUPS, REMOVED, typed
from maddpg.settings.resolve import resolve
from maddpg.training.auto_config import configured

FLAGS_WITH_VALUE = (
    *("-cd", "--config-dir", "-cn", "--config-name", "-cp", "--config-path"),
    *("-c", "--cfg", "-p", "--package", "-i", "--info"),
)
SWEEP_FUNCTIONS = "range|interval|tag|int|float|str|bool|sort|shuffle|glob"
# Each launcher preset's plugin. Its extra has the same name, but for `slurm`.
LAUNCHERS = {"joblib": "joblib", "ray": "ray", "ray_cluster": "ray"}
LAUNCHERS |= dict.fromkeys(("slurm", "slurm_local", "submitit_slurm", "submitit_local"), "submitit")


class _Failure(BaseException):
    """Carries an error past Hydra, which would add a line of its own to an `Exception`."""


class CommandLine:
    """Hydra gets its flags, its own keys, the presets and the sweeps. Other keys pass it by."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.flags: list[str] = []
        self.for_hydra: list[str] = []
        self.fixed: dict[str, Any] = {}
        sweeping = not {"-m", "--multirun", "hydra.mode=MULTIRUN"}.isdisjoint(arguments)
        for previous, argument in zip(["", *arguments], arguments, strict=False):
            if argument.startswith("-") or previous in FLAGS_WITH_VALUE:
                self.flags.append(argument)
            elif argument.startswith("~") and not _is_hydras(key := argument[1:].partition("=")[0]):
                self.fixed[key] = REMOVED
            elif argument.startswith("~"):
                self.for_hydra.append(argument)
            elif argument not in ("experiment=null", "experiment=None"):
                self._take(argument, sweeping)

    def _take(self, argument: str, sweeping: bool) -> None:
        key, text = overrides.divide(argument)
        if key == "hydra/launcher" and (plugin := LAUNCHERS.get(text)):
            require(f"hydra_plugins.hydra_{plugin}_launcher", plugin.replace("submitit", "slurm"))
        if (key, text) == ("hydra/sweeper", "optuna"):
            require("hydra_plugins.hydra_optuna_sweeper", "optuna")
        choices = overrides.choices(re.sub(r"^choice\((.*)\)$", r"\1", text))
        if re.fullmatch(rf"({SWEEP_FUNCTIONS})\(.*\)", text):
            choices = [text]  # its commas are the function's own
        is_text = key == "run_dir" or (overrides.PATH_KEY.fullmatch(key) and not sweeping)
        if key == "hydra.searchpath" and isinstance(places := overrides.read(key, text), list):
            self.for_hydra.append(f"{key}=[{','.join(quote(address(str(p))) for p in places)}]")
        elif _is_hydras(key) and not (key in GROUPS and text.startswith("{")):
            name = key if key in GROUPS else argument.partition("=")[0]
            self.for_hydra.append(f"{name}={text if parse(f'key={text}') else quote(text)}")
        elif sweeping and len(choices) > 1 and not is_text:
            if not parse(f"{key}=0"):
                raise MaddpgError(f"Hydra sweeps only plain ASCII keys. Set {key} in presets.")
            self.for_hydra.append(f"{key}={','.join(_word(each.strip()) for each in choices)}")
        elif not is_text and (found := parse(argument)) and found.is_sweep_override():
            self.for_hydra.append(f"{key}={text}")
        else:
            self.fixed |= (given := overrides.leaves(key, text))
            for name in (name for name in VISIBLE if given.get(name) is not None):
                self.for_hydra.append(f"{name}={_word(str(given[name]))}")

    def resolve(self, composed: DictConfig) -> tuple[Config, list[int] | None]:
        """The settings of the job that is running, and its `seeds`."""
        swept = {}
        for each in filter(None, map(parse, HydraConfig.get().overrides.task)):
            key, value = each.key_or_group, each.value()
            if key not in self.fixed and (isinstance(value, dict) or not _is_hydras(key)):
                swept[key] = overrides.read(key, value) if isinstance(value, str) else value
        layers, seeds = [*layers_in(composed), typed(self.fixed | swept)], None
        for layer in layers:
            seeds = layer.values.pop("seeds", seeds)
        if seeds is not None and not isinstance(seeds, list):
            raise MaddpgError(f"seeds={seeds} must be a list, as in seeds=[0,1,2].")
        return resolve(layers, interpolate=True), seeds and check(list[Seed], seeds, "seeds.")

    def launch(
        self,
        task: Callable[[Config, list[int] | None], float | None],
        job: Callable[[DictConfig], float | None] | None = None,
    ) -> None:
        """Call `task` with what `resolve` gives. In a multirun, `job` stands in for it if given."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        for flags in (("--config-dir", "-cd"), ("--cfg", "-c"), ("--package", "-p")):
            parser.add_argument(*flags)
        given, others = parser.parse_known_args(self.flags)
        if given.config_dir is not None and not Path(given.config_dir).is_dir():
            raise MaddpgError(f"Config directory '{given.config_dir}' not found.")
        if given.cfg and {"-m", "--multirun"} & {*others}:
            raise MaddpgError("--cfg shows one job. Leave out -m, and give each key one value.")
        PresetFolders.config_dir = given.config_dir

        def run(composed: DictConfig) -> float | None:
            if job is not None and HydraConfig.get().mode == RunMode.MULTIRUN:
                return job(composed)
            try:
                config, seeds = self.resolve(composed)
                return (partial(_show, given.package) if given.cfg else task)(config, seeds)
            except Exception as error:
                raise _Failure(error) from None

        if given.cfg in (None, "job", "all") and not (given.package or "").startswith("hydra"):
            _run(run, [*self.for_hydra, *(flag for flag in others if flag != "--resolve")])
            if given.cfg != "all" or given.package:
                return
        kind = "hydra" if given.cfg == "all" and not given.package else given.cfg or "hydra"
        _run(run, [*self.for_hydra, *others, "--cfg", kind, "-p", given.package or "_global_"])


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _word(text: str) -> str:
    """One value in Hydra's grammar: as it is if Hydra reads it as we do, or else as text."""
    found = parse(f"key={text}")
    if not text or found is None or found.is_sweep_override():
        return quote(text)
    value = found.value()
    same = text if isinstance(value, str) else overrides.read("key", text)
    return text if repr(value) == repr(same) else quote(text)


def _is_hydras(key: str) -> bool:
    return key in GROUPS or key.startswith(("hydra.", "hydra/"))


def _final(config: Config) -> Config:
    """As a run would have them, which takes a probe and one instance of the environment."""

    def one(env: EnvConfig, *builder: Any, state: bool) -> BatchedEnv:
        alone = replace(env, num_envs=1, workers=0, isolated=False)
        return make_batched(alone, *builder, state=state)

    try:
        with redirect_stdout(sys.stderr), configured(config, make=one) as (final, *_):
            return final
    except MaddpgError as error:
        print(f"Warning: a run would stop here, so these are not final. {error}", file=sys.stderr)
        return config


def _show(package: str | None, config: Config, seeds: list[int] | None) -> None:
    shown = plain(_final(config)) | ({"seeds": seeds} if seeds else {})
    for part in package.split(".") if package and package != "_global_" else ():
        if not isinstance(shown, dict) or part not in shown:
            raise MaddpgError(f"This run has no key '{package}'.")
        shown = shown[part]
    print(dump_yaml(shown).removesuffix("...\n"), end="")


def _run(function: Callable[[DictConfig], float | None], arguments: Sequence[str]) -> None:
    _register()
    sys.argv[1:] = arguments
    try:
        with env_override({"HYDRA_FULL_ERROR": "1"}):  # Hydra raises, and prints no traceback
            hydra.main(str(CONF), "train", version_base="1.3")(function)()
    except _Failure as failure:
        raise failure.args[0] from failure.args[0].__cause__
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").partition("/")
        if name.startswith("launcher/"):
            name = name.removeprefix("launcher/")
            raise MaddpgError(f"Unknown launcher '{name}'. {suggest(name, LAUNCHERS)}") from error
        if group not in GROUPS:
            raise MaddpgError(_explain(error)) from error
        if group == "env" and ":" in name:
            raise MaddpgError(f"env= takes a preset. For your code, pass env.id={name}") from error
        known = {*names(group), *(o for o in error.options or () if o[0] != "_")}
        raise MaddpgError(f"Unknown {group} preset '{name}'. {suggest(name, known)}") from error
    except Exception as error:  # from a config file or a launcher: the tasks' errors are not here
        raise MaddpgError(_explain(error)) from error


def _register() -> None:
    """Give Hydra what the files under conf/ refer to."""
    store, anything = ConfigStore.instance(), DictConfig({}, flags={"struct": False})
    # A sweeper may set any key. `resolve` is what checks them.
    keys = {key: anything if type(x) is dict else x for key, x in plain(Config()).items()}
    keys["agent"] = DictConfig({"name": Config().agent["name"]}, flags={"struct": False})
    store.store("schema", keys | {"seeds": None})
    Plugins.instance().register(PresetFiles)
    Plugins.instance().register(PresetFolders)
    if "optuna.yaml" in store.list("hydra/sweeper"):  # it minimises, and a job returns its score
        optuna = store.load("hydra/sweeper/optuna.yaml")
        optuna.node.direction = "maximize"
        store.store("optuna", optuna.node, group="hydra/sweeper", provider=optuna.provider)
    OmegaConf.register_new_resolver("gpus_for", lambda d: int("cuda" in str(d)), replace=True)


def _explain(error: BaseException) -> str:
    """One line."""
    return " ".join(line.strip() for line in str(error).splitlines()[:4]) or type(error).__name__
